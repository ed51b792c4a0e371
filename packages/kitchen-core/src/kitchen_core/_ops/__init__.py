"""The ops. Each module holds one family's schemas, checks, outputs, references and public functions."""
