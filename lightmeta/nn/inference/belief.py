"""VariBAD's variational auto-encoder of trials (Zintgraf et al., 2020)."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.nn.inference.decoders import Decoder, default_decoders
from lightmeta.nn.inputs.images import Perception, SeeingPart
from lightmeta.nn.inputs.moments import RunningMoments
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.layers import MLP
from lightmeta.nn.memory.base import Memory
from lightmeta.nn.memory.encoders import GRUEncoder, HistoryEncoder, history_encoder
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps

Kind = TypeVar("Kind", bound=Decoder)

LOG_VARIANCE_RANGE = (-14.0, 6.0)


class BeliefVAE(SeeingPart):
    """Encodes each history into a belief q_t over the task, from which the whole trial is decoded.

    Args:
        latent_size: The size of z.
        encoder: A ``Memory``, or one with its own embedding; by default a ``GRUEncoder``.
        decoders: By default those for whatever differs between the family's tasks.
        kl_weight: β.
        belief_samples: Estimate each trial's mean over t from this many beliefs; null takes them all.
        decode: ``trial`` is the past and the future. ``past`` is the paper's ablation.
        prior: What the KL is taken to: the ``previous`` belief, or the ``fixed`` N(0, I).
    """

    def __init__(
        self,
        *,
        latent_size: int = 5,
        encoder: HistoryEncoder | Memory | None = None,
        decoders: Sequence[Decoder] | None = None,
        kl_weight: float = 0.25,
        belief_samples: int | None = 16,
        decode: Literal["trial", "past"] = "trial",
        prior: Literal["previous", "fixed"] = "previous",
    ) -> None:
        super().__init__()
        checks.positive(latent_size=latent_size, belief_samples=belief_samples)
        checks.non_negative(kl_weight=kl_weight)
        checks.one_of(["trial", "past"], decode=decode)
        checks.one_of(["previous", "fixed"], prior=prior)
        targets = [decoder.target for decoder in decoders or ()]
        if decoders is not None and not 0 < len(targets) == len(set(targets)):
            raise ConfigError(f"decoders needs at least one, and one at most of a kind, but has {targets}.")
        self.latent_size, self.kl_weight, self.belief_samples = latent_size, kl_weight, belief_samples
        self.decode, self.prior = decode, prior
        self._unbuilt = (history_encoder(encoder or self._chosen("encoder", GRUEncoder())), decoders)

    def build(self, spec: Spec) -> None:
        encoder, decoders = self._unbuilt
        self.perception = Perception(spec, self.image_encoder)
        self.encoder = encoder.built(self.perception.spec)
        self.head = MLP(self.encoder.size, (), 2 * self.latent_size)
        self.decoders: Any = nn.ModuleList(
            decoder.seeing(self.image_encoder).built(spec, self.latent_size)
            for decoder in decoders or default_decoders(spec)
        )
        self.moments = RunningMoments(2 * self.latent_size)

    def decoder(self, kind: type[Kind]) -> Kind | None:
        """The decoder of that class, if there is one."""
        return next((decoder for decoder in self.decoders if isinstance(decoder, kind)), None)

    def belief(self, summary: Tensor) -> Gaussian:
        """The belief for the encoder's ``summary [..., size]``."""
        mean, log_variance = self.head(summary).chunk(2, -1)
        return Gaussian(mean, log_variance.clamp(*LOG_VARIANCE_RANGE).exp())

    def summaries(self, trials: Steps, normalizer: Normalizer) -> Tensor:
        """The encoder's, before each step and after the last: ``[trials, time + 1, size]``."""
        return self.encoder(self.perception.step_features(trials, normalizer))

    def forward(self, trials: Steps, normalizer: Normalizer) -> Gaussian:
        """q_0 to q_T, ``[trials, time + 1, latent_size]``; q_t has seen the steps before t."""
        return self.belief(self.summaries(trials, normalizer))

    def kl_loss(self, beliefs: Gaussian, valid: Tensor) -> Tensor:
        """β·KL over the ``valid [trials, time + 1]`` beliefs. It is cheap, so it is never subsampled."""
        mean, variance = (part[:, :-1] for part in beliefs)
        previous = Gaussian(pad(mean, (0, 0, 1, 0)), pad(variance, (0, 0, 1, 0), value=1.0))
        kl = beliefs.kl(previous if self.prior == "previous" else None)
        return self.kl_weight * ((kl * valid).sum(1) / valid.sum(1)).mean()
