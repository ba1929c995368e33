"""Stream text from a transformers MoE model whose whole decode step is one CUDA graph, and time it against stock."""

import argparse
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, StaticCache, TextStreamer
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

import moe_gemm
from moe_gemm.graphs import capture

CHECKPOINT = "ibm-granite/granite-3.1-1b-a400m-instruct"
# That checkpoint's architecture. With no end-of-text token, a random model always runs for the full length.
GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "max_position_embeddings": 131072,
    "rope_theta": 1500000.0,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}


class Decoder:
    """Greedy decoding of one sequence. All its state is in fixed device tensors, so that a step can be captured."""

    def __init__(self, model: Any, prompt: torch.Tensor, new_tokens: int) -> None:
        self.model = model
        self.prompt = prompt
        self.new_tokens = new_tokens
        self.token = prompt.new_zeros(1, 1)  # the last one chosen, and the next step's input
        self.position = prompt.new_zeros(())
        # Attention would otherwise pad the mask to an aligned length in every layer.
        length = (prompt.shape[1] + new_tokens + 15) // 16 * 16
        self.slots = torch.arange(length, device=prompt.device)
        self.cache = StaticCache(model.config, max_cache_len=length)
        if others := {type(layer) for layer in self.cache.layers} - {StaticLayer, StaticSlidingWindowLayer}:
            raise ValueError(
                f"{type(model).__name__} caches state in a {others.pop().__name__}, but this example handles only "
                'full and sliding-window attention; use model.generate(cache_implementation="static")'
            )
        # A sliding layer counts in a Python int, which a graph would freeze. Full layers and a mask do its work.
        self.sliding = list(self.cache.is_sliding)
        self.cache.layers = [StaticLayer(length) for _ in self.cache.layers]
        # Later releases of transformers rename this argument.
        self.cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def prefill(self) -> None:
        """Starts afresh: reads the prompt, and chooses the first new token."""
        self.cache.reset()
        self.position.zero_()
        self._advance(self.prompt)

    def step(self) -> torch.Tensor:
        """Reads `token`, replaces it with the next one, and returns the logits."""
        return self._advance(self.token)

    def captured_step(self) -> Callable[[], torch.Tensor]:
        """`step` as a graph. Call this after `prefill`, which allocates the cache."""
        # Warm-up moves the counters. What it writes to the cache is overwritten by the first real step.
        counters = [layer.cumulative_length for layer in self.cache.layers]
        return capture(self.step, restore=(self.token, self.position, counters), copy_outputs=False)

    def stream(self, step: Callable[[], torch.Tensor], streamer: "TimedStreamer") -> None:
        """After `prefill`, hands tokens to `streamer` as `generate` does, until the text ends or the cache is full."""
        ends = self.model.generation_config.eos_token_id
        streamer.put(self.prompt.cpu())
        for index in range(self.new_tokens):
            if index:
                step()
            token = self.token[0].cpu()
            streamer.put(token)
            if int(token) in (ends if isinstance(ends, list) else [ends]):
                break
        streamer.end()

    @torch.no_grad()
    def _advance(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = self.position + self.slots[: tokens.shape[1]]
        logits: torch.Tensor = self.model(
            input_ids=tokens,
            position_ids=positions[None],
            attention_mask=self._masks(positions),
            use_cache=True,
            logits_to_keep=1,
            **{self.cache_argument: self.cache},
        ).logits[:, -1]
        self.position.add_(tokens.shape[1])
        self.token.copy_(logits.argmax(-1, keepdim=True))
        return logits

    def _masks(self, positions: torch.Tensor) -> torch.Tensor | dict[str, torch.Tensor]:
        """Ready 4-D masks. transformers' own mask for eager attention copies a scalar from the host."""
        age = (positions[:, None] - self.slots)[None, None]
        lowest = torch.finfo(self.model.dtype).min
        full = torch.zeros_like(age, dtype=self.model.dtype).masked_fill_(age < 0, lowest)
        if not any(self.sliding):
            return full
        config = self.model.config.get_text_config()
        sliding = full.masked_fill(age >= config.sliding_window, lowest)
        by_layer = getattr(config, "layer_types", None) is not None
        return {"full_attention": full, "sliding_attention": sliding} if by_layer else sliding


class TimedStreamer:
    """Notes each new token and when it reached the host, and passes it on to be printed. The prompt comes first."""

    def __init__(self, printer: Any = None) -> None:
        self.printer = printer
        self.tokens: list[int] = []
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 2:
            return
        self.times.append(time.perf_counter())
        self.tokens.append(int(tokens))
        if self.printer is not None:
            self.printer.put(tokens)

    def end(self) -> None:
        if self.printer is not None:
            self.printer.end()

    def tokens_per_second(self) -> float:
        """From the first new token to the last, so that the prompt's time is left out."""
        return (len(self.times) - 1) / (self.times[-1] - self.times[0]) if len(self.times) > 1 else float("nan")


def dtype_for(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def random_granite(device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("granitemoe", **GRANITE), dtype=dtype_for(device))
    return model.to(device).eval()


def load(name: str, text: str, device: torch.device) -> tuple[Any, Any, torch.Tensor]:
    """A checkpoint's model and tokenizer, and `text` as its prompt."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype_for(device)).to(device)
    if tokenizer.chat_template is None:
        encoded = tokenizer(text, return_tensors="pt")
    else:
        chat = [{"role": "user", "content": text}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return model, tokenizer, encoded["input_ids"].to(device)


def run_decoder(decoder: Decoder, experts: str, prefill_experts: Any, printer: Any = None) -> TimedStreamer:
    decoder.model.set_experts_implementation(prefill_experts)
    decoder.prefill()
    decoder.model.set_experts_implementation(experts)
    streamer = TimedStreamer(printer)
    decoder.stream(decoder.captured_step(), streamer)
    return streamer


def run_generate(model: Any, prompt: torch.Tensor, new_tokens: int, experts: Any) -> TimedStreamer:
    model.set_experts_implementation(experts)
    streamer = TimedStreamer()
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, streamer=streamer)
    return streamer


def compare(decoder: Decoder, printer: Any) -> dict[str, TimedStreamer]:
    """Decodes with moe_gemm, printing the text, then with the experts that transformers chose when it loaded."""
    model, prompt, new_tokens = decoder.model, decoder.prompt, decoder.new_tokens
    stock = model.get_experts_implementation()
    streamed = run_decoder(decoder, "moe_gemm", "moe_gemm", printer)
    if not prompt.is_cuda:
        return {"moe_gemm, no graph": streamed, "stock, generate()": run_generate(model, prompt, new_tokens, stock)}
    # Each timed run is a second one and prints nothing, so none pays for first calls or for the terminal.
    runs: dict[str, Callable[[], TimedStreamer]] = {
        "moe_gemm, one graph per step": lambda: run_decoder(decoder, "moe_gemm", "moe_gemm"),
        # batched_mm is stock's choice for one token. It copies an expert per slot, so it does not read the prompt.
        "stock batched_mm, the same graph": lambda: run_decoder(decoder, "batched_mm", stock),
        "stock, generate() with no graph": lambda: run_generate(model, prompt, new_tokens, stock),
    }
    return {name: [run() for _ in range(2)][-1] for name, run in runs.items()}


def run_fp8(decoder: Decoder, recipe: str, printer: Any) -> dict[str, TimedStreamer]:
    """Converts the experts to FP8 for good, and decodes with them, printing the text."""
    moe_gemm.integrations.transformers.quantize_experts(decoder.model, f"fp8_{recipe}")
    streamed = run_decoder(decoder, "moe_gemm", "moe_gemm", printer)
    if not decoder.prompt.is_cuda:
        return {f"moe_gemm FP8 {recipe}, no graph": streamed}
    return {f"moe_gemm FP8 {recipe}, one graph": run_decoder(decoder, "moe_gemm", "moe_gemm")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=CHECKPOINT, help="a name on the Hugging Face Hub, or a folder")
    source.add_argument("--random-weights", action="store_true", help="the default model's architecture, offline")
    parser.add_argument("--prompt", default="Explain why the sea has tides.")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument(
        "--fp8", nargs="?", const="block", choices=["block", "row"], help="quantise the experts (default: block scales)"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    args = parser.parse_args()
    if args.max_new_tokens < 2:
        parser.error(f"--max-new-tokens is {args.max_new_tokens}; timing a step needs at least 2")
    if not args.prompt:
        parser.error("--prompt is empty; it needs some text")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU; pass --device cpu")
    return args


def main() -> None:
    args = parse_arguments()
    device = torch.device(args.device)
    if device.type == "cuda":
        print(f"Running on {torch.cuda.get_device_name(device)}. The first run compiles the kernels.")
    else:
        print("Running on the CPU back end, in float32 and without a graph.")
    moe_gemm.integrations.transformers.register()

    if args.random_weights:
        print("The weights are random and the prompt's bytes are its tokens, so there is no text to show.")
        model, printer = random_granite(device), None
        prompt = torch.tensor([list(args.prompt.encode())], device=device)
    else:
        try:
            model, tokenizer, prompt = load(args.model, args.prompt, device)
        except OSError as error:
            raise SystemExit(f"Cannot load {args.model}: {error}\nPass --random-weights to run offline.") from error
        printer = TextStreamer(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        print(f"\n> {args.prompt}\n")

    decoder = Decoder(model, prompt, args.max_new_tokens)
    # The unquantised runs come first, while their weights exist.
    runs = compare(decoder, None if args.fp8 else printer)
    if args.fp8:
        runs = run_fp8(decoder, args.fp8, printer) | runs
    print(f"\n{'greedy decoding, batch 1':<34} {'tokens':>6} {'tokens/s':>9}")
    for name, run in runs.items():
        print(f"{name:<34} {len(run.tokens):>6} {run.tokens_per_second():>9.1f}")


if __name__ == "__main__":
    main()
