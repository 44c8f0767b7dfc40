"""Chapter 14's attention against torch's flash backend, and its RMSNorm against `torch.compile`."""

import tempfile

import torch
from chapters import definitions_in
from tables import print_comparisons

import d2l_parallel as dp

if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        chapter = definitions_in("14_triton.ipynb", folder)
        comparisons = {}
        for head_dim in (64, 128):
            for name, backward in [("Forward", False), ("Backward", True)]:
                variants = chapter.attention_variants(backward, head_dim)
                del variants["torch's cuDNN"]
                label = f"{name}, head dimension {head_dim}: flash, ours"
                comparisons[label] = dp.compare(variants, budget=0.5)
        variants = chapter.rms_norm_variants()
        del variants["eager"]
        for clock in ("wall", "device"):
            label = f"RMSNorm, both passes, {clock} time: `torch.compile`, ours"
            comparisons[label] = dp.compare(variants, clock=clock, budget=0.3)
        print_comparisons(comparisons)
