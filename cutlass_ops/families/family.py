"""The four questions that every family of kernels answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, Generic, NamedTuple, TypeVar

from cutlass_ops.emitter.kernels import Kernel
from cutlass_ops.families.problem import Config, Gpu
from cutlass_ops.families.schedule import Schedule

Problem = TypeVar("Problem")


class Estimate(NamedTuple):
    time: float
    """In nanoseconds."""
    config: Config
    """With what only the cost model can choose filled in."""


class Family(ABC, Generic[Problem]):
    """A family's answers for one problem.

    `configs` and `cost` only decide the speed, and see plain numbers. The other methods may also see symbolic sizes,
    and whatever they branch on becomes a requirement of an export.
    """

    api: ClassVar[int | None] = None
    """The value of the keyword `api` that selects it. With None, it serves any."""
    is_stock: ClassVar[bool] = False

    def __init__(self, problem: Problem, asked: Config, gpu: Gpu) -> None:
        self.problem, self.asked, self.gpu = problem, asked, gpu

    @staticmethod
    def serves(problem: Problem) -> bool:
        """Whether it is of the kind that this family is for."""
        return True

    def configs(self) -> Iterable[Config]:
        """The candidates, within what was asked for. Some may be illegal. Of two with one cost, the first wins."""
        return [self.asked]

    def problem_objection(self) -> str | None:
        """Why no config can take the problem. Nothing else is asked of a family that has such a reason."""
        return None

    def objection(self, config: Config) -> str | None:
        """Why this one cannot."""
        return None

    def cost(self, config: Config, limit: float) -> Estimate:
        """Of a legal config. Any time of `limit` or more loses, so it need not be exact."""
        return Estimate(0, config)

    @abstractmethod
    def launches(self, schedule: Schedule, config: Config) -> None:
        """Adds those of a legal config, and reserves their workspace."""

    @abstractmethod
    def kernel(self, config: Config) -> Kernel:
        """The one that does the work."""
