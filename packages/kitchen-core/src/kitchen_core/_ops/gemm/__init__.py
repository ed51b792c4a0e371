"""The ops of kitchen-gemm: products and linears."""
