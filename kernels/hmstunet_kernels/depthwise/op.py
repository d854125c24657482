from .reference import depthwise_reference as depthwise_conv_norm  # noqa: F401
