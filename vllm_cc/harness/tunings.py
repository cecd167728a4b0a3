"""Flags of stock's own that can speed up its CC path. `best-stock` is the fastest set of them."""

TUNINGS = {
    "large-graphs": "--compilation-config.max_prefill_cudagraph_capture_tokens=4096",
    "full-graphs": "--compilation-config.cudagraph_mode=FULL",
    "two-frontends": "--api-server-count=2",
    "no-async": "--no-async-scheduling",
}
# What a search tries. Each costs a server, so these are the likeliest of the sixteen sets.
CANDIDATES = (
    "stock",
    "stock+large-graphs",
    "stock+large-graphs+full-graphs",
    "stock+large-graphs+two-frontends",
)
BEST_STOCK = "best-stock"


def option_of(tuning: str) -> str:
    """The option of `vllm serve` that it sets."""
    flag = TUNINGS[tuning].partition("=")[0].partition(".")[0]
    return flag.removeprefix("--").removeprefix("no-").replace("-", "_")
