"""The recurrent state-space model (Hafner et al., 2019). A state is [h, z], one tensor ``[..., size]``."""

import torch
from torch import Tensor, nn

from lightmeta.nn.layers import normalized_mlp
from lightmeta.nn.models.latents import Latent


class LatentDynamics(nn.Module):
    """h_t = f(h_{t-1}, z_{t-1}, a_{t-1}), a prior p(z_t | h_t), and a posterior q(z_t | h_t, e_t)."""

    reluctance: Tensor

    def __init__(self, latent: Latent, memory_size: int, width: int, action_size: int) -> None:
        super().__init__()
        self.latent, self.memory_size, self.size = latent, memory_size, memory_size + latent.size
        self.gates = normalized_mlp(self.size + action_size, [width], 3 * memory_size)
        # The update gates start mostly shut, each to its own degree, so h remembers for 3 to 50 steps.
        self.register_buffer("reluctance", torch.linspace(1, 4, memory_size), persistent=False)
        self.prior = normalized_mlp(memory_size, [width], latent.output_size)
        self.posterior = normalized_mlp(memory_size + width, [width], latent.output_size)

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        """The next h."""
        reset, candidate, update = self.gates(torch.cat([state, action], -1)).chunk(3, -1)
        proposal = (reset.sigmoid() * candidate).tanh()
        return state[..., : self.memory_size].lerp(proposal, (update - self.reluctance).sigmoid())

    def imagine(self, state: Tensor, action: Tensor, *, deterministic: bool = False) -> Tensor:
        """The next state, by the prior."""
        memory = self.advance(state, action.clamp(-1, 1))
        return torch.cat([memory, self.latent.sample(self.prior(memory), deterministic=deterministic)], -1)

    def filter(
        self, state: Tensor, action: Tensor, embedding: Tensor, *, deterministic: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The next state, having seen ``embedding``, and the posterior that its z came from."""
        memory = self.advance(state, action)
        posterior = self.posterior(torch.cat([memory, embedding], -1))
        return torch.cat([memory, self.latent.sample(posterior, deterministic=deterministic)], -1), posterior

    def forward(
        self, actions: Tensor, embeddings: Tensor, *, deterministic: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Filter ``[batch, time]`` from the zero state; each action is the one that led to its embedding."""
        state, states, posteriors = actions.new_zeros(len(actions), self.size), [], []
        for action, embedding in zip(actions.unbind(1), embeddings.unbind(1), strict=True):
            state, posterior = self.filter(state, action, embedding, deterministic=deterministic)
            states.append(state)
            posteriors.append(posterior)
        return torch.stack(states, 1), torch.stack(posteriors, 1)
