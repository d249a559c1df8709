"""Break a layout on purpose."""

import dataclasses


def shift_columns():
    """In every layer, the rank that holds the MLP's first columns takes its span one unit too late."""
    from vllm_tppad.layout.columns import Columns

    spans = Columns.spans

    def shifted(self, ranks, rotation_index):
        return [
            dataclasses.replace(span, start=span.start or self.unit(ranks))
            for span in spans(self, ranks, rotation_index)
        ]

    Columns.spans = shifted


def shift_heads():
    """In every layer, the rank that holds the first KV group takes its heads one group too late."""
    from vllm_tppad.layout.heads import Heads, HeadSpans

    spans = Heads.spans

    def shifted(self, ranks, rotation_index):
        return [
            HeadSpans(
                dataclasses.replace(query, start=self.query // self.kv), dataclasses.replace(kv, start=1)
            )
            if kv.start == 0
            else HeadSpans(query, kv)
            for query, kv in spans(self, ranks, rotation_index)
        ]

    Heads.spans = shifted
