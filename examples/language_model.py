"""Generate text with a Hugging Face model, before and after `wn.patch`. It needs transformers.

Without a GPU, the kernels run in Triton's interpreter, which is slow.
"""

import argparse
import os

import torch

import wavenorm as wn


def main() -> None:
    """Print the model's greedy answer with its own norms, and then with wavenorm's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    # This imports Triton, which reads that variable.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)

    def answer() -> str:
        return tokenizer.decode(model.generate(**prompt, do_sample=False, max_new_tokens=options.tokens)[0])

    print(f"original: {answer()!r}")
    report = wn.patch(model)
    print(f"patched:  {answer()!r}")
    print(report)


if __name__ == "__main__":
    main()
