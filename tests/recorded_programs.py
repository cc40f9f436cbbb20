"""Records one call and compiles it with a given compiler, so that a test can see the program."""

import types

import torch
from kiln._export import recorded
from kiln._export.sources import ModuleSource
from kiln._native import SourceKind
from packages import Calling
from torch.export import Dim, ShapesCollection


class _Examples(ModuleSource):
    """An export would record with dense copies, and these keep their strides."""

    def inputs_at(self, point, sizes):
        return self.examples


class RecordedProgram:
    @torch.no_grad()
    def __init__(self, compiler, function, args, dynamic=False, is_inference=False):
        shapes = ShapesCollection()
        for x in args if dynamic else ():
            shapes[x] = {dim: Dim.AUTO for dim, size in enumerate(x.shape) if size > 1}
        source = _Examples(Calling(function), tuple(args), {}, shapes)
        builds, point = types.SimpleNamespace(compiler=compiler), source.sizes.general_point
        variant = recorded.make_variant(source, source.sizes, builds, point)
        [self.program], _ = compiler.compile(variant.importer, variant.constants, 0, is_inference)
        self._variant = variant

    @torch.no_grad()
    def __call__(self, *args):
        sizes = torch.tensor([size for x in args for size in x.shape]).numpy().tobytes()
        numbers = self._variant.domain.admit(sizes)
        given = {SourceKind.INPUT: args, SourceKind.NUMBER: numbers}
        assert numbers is not None, "the recording does not hold for these sizes"
        return self.program.run([given[kind][k] for kind, k in self._variant.arguments])
