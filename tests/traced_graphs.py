"""Compiles a graph of ATen calls through the importer of exported programs, without running it."""

import torch
from kiln._export.fx_importer import GraphImporter


class TracedGraph:
    def __init__(self, compiler, module, is_inference=False):
        graph = GraphImporter(module, (), compiler.importer())
        [self.program], _ = compiler.compile(graph.native, graph.constants, 0, is_inference)
        self._attributes = graph.attributes

    @torch.no_grad()
    def __call__(self, arguments):
        return self.program.run([*arguments, *self._attributes])
