"""The transformers backend: transformers' own model code, with our paged attention and kernels.

`meta_model` builds a model without weights, and `weights` loads them. `attention_trace` finds each
layer's kind of attention, `paged_attention` runs it, and `model` checks the result against eager
attention before serving. `probes` keeps changed code from hitting old pages. `tensor_parallel` and
`pipeline` split the model over ranks.
"""
