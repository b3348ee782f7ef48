"""The other modules' known answers, through an accelerator's loops."""

import jax
import laws
import numpy as np
import pytest
from test_default import (  # noqa: F401
    test_refinement_is_exact,
    test_refinement_without_its_check_is_caught,
    test_under_jit_and_vmap_in_float32_each_run_is_tuned_on_its_own,
    too_coarse,
)
from test_gradient import test_nuts_tunes_itself_and_reports_depth_and_energy  # noqa: F401
from test_known_answers import (  # noqa: F401
    expect_law,
    test_bounded_integer,
    test_invalid_exact_draws_are_reported,
    test_mixture,
    test_nan_proposals_are_refused_and_reported,
    test_normal_model_by_gibbs,
)

import jaxmcmc as mc

KEY = jax.random.key(0)
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.usefixtures("accelerator"),
    pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning"),
]


@pytest.mark.parametrize("kernel", [mc.Auto(), mc.HMC(target_acceptance=0.98)], ids=["Auto", "HMC"])
def test_trajectories_of_many_turns(kernel, expect):
    def banana(x):
        return laws.normal(x[0]) + laws.normal((x[1] - x[0] ** 2 / 2) / 0.2)

    result = mc.sample(KEY, banana, np.zeros(2), kernel, chains=32, draws=4000)
    assert result.stats["n_steps"].max() > 16
    expect(result.draws, [0, 0.5])
    expect(result.draws[..., 0] ** 2, 1)
