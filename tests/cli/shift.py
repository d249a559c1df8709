"""Break a layout on purpose."""

import dataclasses


def shift_columns(layer=None):
    """In one layer or all, the rank that holds the MLP's first columns takes its span one unit too late."""
    from vllm_tppad.layout.columns import Columns

    spans = Columns.spans

    def shifted(self, ranks, rotation_index):
        if layer not in (None, rotation_index):
            return spans(self, ranks, rotation_index)
        return [
            dataclasses.replace(span, start=span.start or self.unit(ranks))
            for span in spans(self, ranks, rotation_index)
        ]

    Columns.spans = shifted


def shift_heads(layer=None):
    """In one layer or all, the rank that holds the first KV group takes its heads one group too late."""
    from vllm_tppad.layout.heads import Heads, HeadSpans

    spans = Heads.spans

    def shifted(self, ranks, rotation_index):
        if layer not in (None, rotation_index):
            return spans(self, ranks, rotation_index)
        return [
            HeadSpans(
                dataclasses.replace(query, start=self.query // self.kv), dataclasses.replace(kv, start=1)
            )
            if kv.start == 0
            else HeadSpans(query, kv)
            for query, kv in spans(self, ranks, rotation_index)
        ]

    Heads.spans = shifted


def spoil_output(name, when=lambda output: True):
    """On several ranks, the row-parallel layer whose prefix ends so gives half as much again."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    forward = RowParallelLinear.forward

    def spoiled(self, *args, **kwargs):
        result = forward(self, *args, **kwargs)
        output = result[0] if self.return_bias else result
        if self.tp_size > 1 and self.prefix.endswith(name) and when(output):
            output *= 1.5
        return result

    RowParallelLinear.forward = spoiled
