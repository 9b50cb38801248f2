"""Trajectory clustering, after DeepCluster (Caron et al., 2018) and CARML (Jabri et al., 2019)."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lightmeta.errors import ConfigError
from lightmeta.functional import masked_mean
from lightmeta.functional.clusters import mixture_of_trajectories, spread_out, whiten
from lightmeta.functional.sequences import gather_steps, spread_over
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import WatchingMethod
from lightmeta.nn import MLP, ImageEncoder
from lightmeta.nn.inputs.images import Perception
from lightmeta.replay.working_set import WorkingSet
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps


class TrajectoryClustering(WatchingMethod):
    """Sorts trials into clusters without rewards, and learns q(k|s). ``data.clusters`` makes tasks of them.

    Each round labels trials by a mixture on their states' embeddings, and then trains those embeddings to
    predict the labels.

    Args:
        clusters: The mixture's components.
        embedding_size: The size of a state's embedding.
        hidden_sizes: The layer widths of the network that computes it.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``.
        labelled_trials: The trials that a round labels, summed over the devices.
        states_per_trial: The states that stand for a trial, spread evenly over it.
        batch_size: The states in one update, summed over the devices.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
        normalize_observations: Standardise what the network reads, by running statistics.

    Attributes:
        shares: ``[clusters]``, each one's share of the latest round's trials.
    """

    labelled: WorkingSet
    shares: Tensor
    exemplars: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        clusters: int = 20,
        embedding_size: int = 8,
        hidden_sizes: Sequence[int] = (64, 64),
        image_encoder: ImageEncoder | None = None,
        labelled_trials: int = 512,
        states_per_trial: int = 8,
        batch_size: int = 256,
        updates_per_step: float = 0.02,
        normalize_observations: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            spec, updates_per_step=updates_per_step, normalize_observations=normalize_observations, **kwargs
        )
        checks.positive(clusters=clusters, embedding_size=embedding_size, hidden_sizes=hidden_sizes)
        checks.positive(states_per_trial=states_per_trial, batch_size=batch_size)
        if labelled_trials < clusters:
            raise ConfigError(
                f"labelled_trials must be at least the {clusters} clusters, but is {labelled_trials}."
            )
        self.labelled_trials, self.states_per_trial = labelled_trials, states_per_trial
        self.batch_size, self.perception = batch_size, Perception(spec, image_encoder)
        self.encoder = MLP(self.perception.size, hidden_sizes, embedding_size)
        self.classifier = MLP(embedding_size, (), clusters)
        self.register_buffer("shares", torch.zeros(clusters))
        # Each cluster's most typical trial. The next mixture starts from these, so a label keeps its meaning.
        self.register_buffer("exemplars", torch.zeros(clusters, states_per_trial, spec.observation_size))

    def embed(self, observation: Tensor) -> Tensor:
        return self.encoder(self.perception(observation, self.normalizer))

    def forward(self, observation: Tensor | ArrayLike) -> Tensor:
        """log q(k|s), ``[..., clusters]``, for a raw, flat ``observation [..., observation_size]``."""
        observation = torch.as_tensor(observation, dtype=torch.float32, device=self.shares.device)
        return self.classifier(self.embed(observation)).log_softmax(-1)

    def labels(self, trials: Steps) -> Tensor:
        """The likeliest cluster ``[trials]`` of each of ``trials [trials, time]``, by all its states."""
        return (self(trials.next_observation) * trials.valid.unsqueeze(-1)).sum(1).argmax(-1)

    def create_stores(self) -> None:
        super().create_stores()
        self.labelled = WorkingSet(self.device)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        if self.env_steps <= self.warmup_steps:
            return
        stored = self.replay.sample_trials(self.per_device(self.labelled_trials))
        times = spread_over(stored.valid, self.states_per_trial)
        # Every device fits the same mixture, on the trials of all.
        states = self.gather_over_devices(gather_steps(stored.next_observation, times))
        labels = self.fit_mixture(states).repeat_interleave(self.states_per_trial)
        self.labelled.fill({"observation": states.flatten(0, 1), "label": labels})

    def fit_mixture(self, states: Tensor) -> Tensor:
        """One label for each trial of ``states [trials, states_per_trial, observation_size]``."""
        count, begun = len(self.shares), bool(self.shares.any())
        embeddings = self.embed(torch.cat([states, self.exemplars]) if begun else states)
        points = normalize(whiten(embeddings.flatten(0, 1)), dim=-1).unflatten(0, embeddings.shape[:2])
        means = points.mean(1)
        centres = means[-count:] if begun else means[spread_out(means, count)]
        labels = mixture_of_trajectories(points[: len(states)], centres).argmax(1)
        members = one_hot(labels, count).T.float()
        self.shares.copy_(members.mean(1))
        means = means[: len(states)]
        distances = torch.cdist(members @ means / members.sum(1, keepdim=True).clamp(min=1), means)
        # Both trials of a pair are equally far from their mean. Rounding must not choose between them.
        distances += torch.linspace(0, 1e-3, len(means), device=means.device)
        # An empty cluster starts again from the trial that its own cluster fits worst.
        misfit = distances.gather(0, labels.unsqueeze(0))[0].argsort(descending=True)[:count]
        typical = distances.masked_fill(members == 0, torch.inf).argmin(1)
        self.exemplars.copy_(states[typical.where(self.shares > 0, misfit)])
        return labels

    def update(self) -> Metrics:
        batch = self.labelled.next_minibatch(self.per_device(self.batch_size))
        # By inverse frequency, or one large cluster would swallow the rest.
        weight = 1 / self.shares[batch["label"]]
        errors = -self(batch["observation"]).gather(1, batch["label"].unsqueeze(1))[:, 0]
        loss = (weight * errors).sum() / weight.sum()
        self.minimize(loss)
        return {"label_loss": loss, "clusters_in_use": (self.shares > 0).sum().float()}

    def held_out_losses(self, trials: Steps) -> Metrics:
        labels = self.labels(trials).view(-1, 1, 1).expand(*trials.valid.shape, 1)
        errors = -self(trials.next_observation).gather(-1, labels)[..., 0]
        return {"label_loss": masked_mean(errors, trials.valid)}
