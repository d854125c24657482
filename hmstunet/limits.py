"""The largest settings that a run takes. A checkpoint with a larger one is damaged."""

MAXIMA = {
    **dict.fromkeys(("crop", "min_side", "max_side", "long_side"), 65536),
    "decoder_width": 4096,
    "mdca_kernel_size": 31,
}
