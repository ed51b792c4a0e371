"""The ops of kitchen-quant: quantizers and AdaLN."""
