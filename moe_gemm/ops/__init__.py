"""The public functions: argument checks, `torch.library` ops and their gradients."""
