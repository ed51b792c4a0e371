"""PEFT's adapters on quantized layers."""
