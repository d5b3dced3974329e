"""Ways to split a model, and cores that are quick to start."""

from tests.support.core import open_core

TP, PP = {"tp": 2}, {"pp": 2}
EP = TP | {"enable_expert_parallel": True}
DP = TP | {"enable_dp_attention": True}
HALVES = DP | {"enable_microbatch": True, "overlap_min_tokens": 1}
CP = {"cp": 2}
SP = TP | {"enable_sequence_parallel": True, "overlap_min_tokens": 8}
SPARE = PP | {"pp_buffer_stages": 1}


def split_core(model, layout, **settings):
    return open_core(model, **{"dtype": "float32", "max_num_seqs": 4} | layout | settings)
