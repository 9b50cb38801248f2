"""What a memory is, and those that need no recurrence."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn

from lightmeta.errors import ConfigError
from lightmeta.functional.returns import discounted_sums
from lightmeta.nn.part import Part
from lightmeta.settings import checks

State = dict[str, Tensor]

CHECKED_STEPS = 6
# Agents keep these beside a memory's own entries.
RESERVED = {"action_mask", "clock", "episode", "latent", "noise"}
RESERVED |= {"context_length", "context_reward", "since_draw", "window_age"}


class Memory(Part):
    """Summarises a sequence of vectors. It trains on whole sequences, and acts step by step.

    Attributes:
        size: The length of a summary. The constructor sets it.
        input_size: The length that it would like each step to be embedded in.
        can_resume: Whether the summary is the whole state, and ``forward`` takes one as ``start``.
    """

    size: int
    input_size, can_resume = 64, False

    def build(self, input_size: int, max_steps: int) -> None:
        """Create the layers. Training trials have about ``max_steps``, but an agent may run for longer."""

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        """Tensors ``[batch, ...]`` before the first step. The entry ``summary`` is ``[batch, size]``."""
        return {"summary": torch.zeros(batch_size, self.size, device=device)}

    def forward(self, inputs: Tensor) -> Tensor:
        """The summary after each of ``inputs [batch, time, input_size]``, ``[batch, time, size]``.

        By default it takes one ``step`` after another. Override it if there is a faster way.
        """
        states = accumulate(
            inputs.unbind(1), self.step, initial=self.initial_state(len(inputs), inputs.device)
        )
        return torch.stack([state["summary"] for state in states][1:], 1)

    def step(self, state: State, input: Tensor) -> State:
        """The state after ``input [batch, input_size]``. Its summary is what ``forward`` gives there."""
        raise NotImplementedError

    def summaries(self, inputs: Tensor, *start: Tensor) -> Tensor:
        """The summary after 0, 1, … steps, ``[batch, time + 1, size]``."""
        first = start[0] if start else self.initial_state(len(inputs), inputs.device)["summary"]
        return torch.cat([first.unsqueeze(1), self(inputs, *start).float()], 1)

    def built(self, input_size: int, max_steps: int) -> Self:
        memory = super().built(input_size, max_steps)
        if taken := memory.initial_state(1, torch.device("cpu")).keys() & RESERVED:
            raise ConfigError(
                f"{type(self).__name__}'s state must not have an entry {min(taken)}. Rename it."
            )

        def both_ways() -> tuple[Tensor, Tensor]:
            inputs = torch.rand(2, min(CHECKED_STEPS, max_steps), input_size)
            return memory(inputs), Memory.forward(memory, inputs)

        require_agreement(memory, both_ways, "step")
        return memory


class MeanMemory(Memory):
    """m_t ∝ (e_0 + Σ_i e_i) / (w + t), with e_0 and w learned. It is the cheapest, and blind to order.

    That suffices where the task is fixed and observations show the whole state. w starts at a quarter of a
    trial, so that early on the mean also counts. Past a training trial's length t stands still, and old steps
    fade as fast as new ones come. So an agent that runs on stays among the summaries that it knows.

    Args:
        size: The length of each step's embedding e_i.
    """

    gain: Tensor

    def __init__(self, *, size: int = 64) -> None:
        super().__init__()
        checks.positive(size=size)
        self.size = self.input_size = size

    def build(self, input_size: int, max_steps: int) -> None:
        self.embedding = nn.Linear(input_size, self.size)
        self.prior = nn.Parameter(torch.zeros(self.size))
        self.log_weight = nn.Parameter(torch.full((1,), math.log(max(1, max_steps / 4))))
        self.max_steps = max_steps
        # The mean of n unrelated steps is √n times smaller than each.
        self.register_buffer("gain", torch.tensor(0.3 * math.sqrt(max_steps)))

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        weight = self.log_weight.exp().expand(batch_size, 1)
        return {"summary": self.gain * self.prior / weight, "weight": weight}

    def forward(self, inputs: Tensor) -> Tensor:
        embedded = self.embedding(inputs).float()
        early, late = embedded[:, : self.max_steps], embedded[:, self.max_steps :]
        weight = self.log_weight.exp() + torch.arange(1, early.shape[1] + 1, device=inputs.device)
        means = (self.prior + early.cumsum(1)) * (self.gain / weight.unsqueeze(1))
        if not late.shape[1]:
            return means
        added = (late + self.prior / self.max_steps) * (self.gain / weight[-1])  # e_0 does not fade.
        added = torch.cat([means[:, -1:], added], 1).mT.flip(-1)
        faded = discounted_sums(added, added.new_full(added.shape[-1:], 1 - 1 / self.max_steps))
        return torch.cat([means[:, :-1], faded.flip(-1).mT], 1)

    def step(self, state: State, input: Tensor) -> State:
        mean, most = state["summary"], self.log_weight.exp() + self.max_steps
        weight = torch.minimum(state["weight"] + 1, most)
        steps_sum = mean * weight - self.gain * self.prior
        lost = torch.where(state["weight"] > most - 0.5, steps_sum / self.max_steps, mean)
        return {"summary": mean + (self.gain * self.embedding(input) - lost) / weight, "weight": weight}


class MaxMemory(Memory):
    """m_t = max(0, e_1, …, e_t) in each entry: which things have happened, but not when or how often.

    A step that repeats an earlier one changes nothing, so a long rest does not drown the few steps that told
    something, and what it learns on short episodes holds on long ones. It cannot average out noise.

    Args:
        size: The length of each step's embedding e_i.
    """

    can_resume = True

    def __init__(self, *, size: int = 64) -> None:
        super().__init__()
        checks.positive(size=size)
        self.size = self.input_size = size

    def build(self, input_size: int, max_steps: int) -> None:
        self.embedding = nn.Sequential(nn.ReLU(), nn.Linear(input_size, self.size), nn.ReLU())

    def forward(self, inputs: Tensor, start: Tensor | None = None) -> Tensor:
        most = self.embedding(inputs).float().cummax(1).values
        return most if start is None else torch.maximum(most, start.unsqueeze(1))

    def step(self, state: State, input: Tensor) -> State:
        return {"summary": torch.maximum(state["summary"], self.embedding(input))}


class NoMemory(Memory):
    """The control: its summary is one 0, whatever has happened."""

    size = input_size = 1

    def __init__(self) -> None:
        super().__init__()

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.new_zeros(*inputs.shape[:2], 1)

    def step(self, state: State, input: Tensor) -> State:
        return {"summary": state["summary"]}


@torch.no_grad()
def require_agreement(part: Part, both_ways: Callable[[], tuple[Tensor, Tensor]], step: str) -> None:
    """Refuse ``part`` unless ``both_ways`` gives one result by its ``forward`` and by its ``step`` method."""
    training, weights = part.training, [weight.clone() for weight in part.parameters()]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # A layer that starts at zero would hide all that comes before it.
        for weight in part.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
        part.eval()
        whole, stepped = both_ways()
    part.train(training)
    for weight, value in zip(part.parameters(), weights, strict=True):
        weight.copy_(value)
    if whole.shape != stepped.shape or not torch.allclose(whole, stepped, atol=1e-3, rtol=1e-2):
        how = f"shape {tuple(stepped.shape)} for {tuple(whole.shape)}"
        how = how if whole.shape != stepped.shape else f"a gap of {(whole - stepped).abs().max():.2g}"
        raise ConfigError(
            f"encoder is a {type(part).__name__}, whose {step} disagrees with its forward on the same "
            f"steps ({how}). The agent would act on another memory than the one that is trained."
        )
