"""Images and audio in chat messages.

The frontend validates an image (`decoding`) and reserves its tokens (`layouts`), without torch. The
core computes its embeddings (`tower`, `encoders`) outside the steps, and only for tokens whose KV
is not cached.
"""
