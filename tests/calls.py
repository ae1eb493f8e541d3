"""The package's sample of each operator, for the tests that hold for all of them."""

import torch

from ntops_quant import reference
from ntops_quant.check import samples
from tests.support import DEVICE, assert_same_bits

NAMES = reference.__all__


class Call(samples.Call):
    def first(self, rows):
        return self._replace(by_row={name: value[:rows] for name, value in self.by_row.items()})

    def mapped(self, change):
        """Apply `change` to each tensor."""

        def each(arguments):
            return {
                n: change(v) if isinstance(v, torch.Tensor) else v for n, v in arguments.items()
            }

        return Call(self.name, each(self.by_row), each(self.fixed))

    def on_meta(self):
        call = self.mapped(lambda tensor: tensor.to("meta"))
        packed = {n: v.to("meta") for n, v in call.fixed.items() if isinstance(v, torch.nn.Module)}

        return call._replace(fixed=call.fixed | packed)


def make(name, rows=3, **options):
    return Call(*samples.make(name, rows, **options).on(DEVICE))


def assert_same_results(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_same_bits(ours, theirs)


def scales(*shape):
    return torch.rand(shape, device=DEVICE) + 0.5
