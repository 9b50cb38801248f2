"""The base of methods that run soft actor-critic on features of their own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightmeta import checks
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.methods.soft_learner import SoftLearner
from lightmeta.nn import Critic, ImageEncoder, Perception, Policy
from lightmeta.spec import Spec, Steps, Transitions


class ActorCriticMethod(OffPolicyMethod, SoftLearner):
    """Learns from replay, with the networks and the losses of a ``SoftLearner``.

    Args:
        extra_features: How many features a subclass appends to those of ``self.perception``.
        policy: By default a ``TanhGaussianPolicy``, or a ``CategoricalPolicy`` for actions of only choices.
        critic: By default a ``QCritic`` with two members.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``. The critic trains it.
        hidden_sizes: The layer widths of the policy and the critic.
        policy_learning_rate: The policy's own rate.
        target_rate: How far each update moves the target critic towards the critic.
        reward_scale: Multiplies the rewards that the critic learns from.
        temperature: α, the weight of the entropy bonus; only its start if it is tuned.
        tune_temperature: Adjust α so that the policy's entropy meets ``target_entropy``.
        target_entropy: In nats. By default -1 for each of an action's numbers, and 0.3·ln n for each choice
            among n. Masks lower it in proportion.
        cql_weight: Above 0, the critic is conservative (Kumar et al., 2020): it pushes down the values of
            actions that the data does not hold.
        cql_samples: For continuous actions, CQL draws this many uniformly, and as many from the policy.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        extra_features: int = 0,
        policy: Policy | None = None,
        critic: Critic | None = None,
        image_encoder: ImageEncoder | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        policy_learning_rate: float | None = None,
        target_rate: float = 0.005,
        reward_scale: float = 1.0,
        temperature: float = 1.0,
        tune_temperature: bool = True,
        target_entropy: float | None = None,
        cql_weight: float = 0.0,
        cql_samples: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.positive(policy_learning_rate=policy_learning_rate)
        self.policy_learning_rate = policy_learning_rate
        self.perception = Perception(spec, image_encoder)
        self._learner_settings: dict[str, Any] = {
            "policy": policy,
            "critic": critic,
            "hidden_sizes": hidden_sizes,
            "target_rate": target_rate,
            "reward_scale": reward_scale,
            "temperature": temperature,
            "tune_temperature": tune_temperature,
            "target_entropy": target_entropy,
            "cql_weight": cql_weight,
            "cql_samples": cql_samples,
        }
        self._build(self.perception.size + extra_features, **self._learner_settings)

    def new_learner(self, extra_features: int) -> SoftLearner:
        """Another learner with this one's settings and normaliser, and with networks of its own."""
        learner = SoftLearner()
        learner.spec, learner.discount, learner.normalizer = self.spec, self.discount, self.normalizer
        learner._build(self.perception.size + extra_features, **self._learner_settings)
        return learner

    def learning_rates(self) -> dict[str, float | None]:
        return {"policy": self.policy_learning_rate}

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        self.policy.schedule(self.env_steps)

    def learn(self, batch: Transitions, **other_losses: Tensor) -> dict[str, Tensor]:
        """One step on the sum of SAC's losses and any others, then move the targets. Returns the metrics."""
        losses, metrics = self.soft_losses(batch)
        losses |= other_losses
        self.minimize(losses)
        self.move_targets()
        return losses | metrics
