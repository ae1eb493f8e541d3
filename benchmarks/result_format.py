"""The keys that a result file must have. `docs/evaluation.md` says what they mean.

In a shape, a dict lists the keys that must be there, `{str: X}` is any number of keys, and `[X]`
is a list.
"""

from typing import Any

_NUMBER = (int, float)
_FIGURES, _TEXTS, _PAIRS = {str: _NUMBER}, {str: str}, {str: [_NUMBER]}
_SIDES = {"stock": _NUMBER, "ours": _NUMBER}

_CASE = {
    **dict.fromkeys(("op", "case", "axes", "commit", "date"), str),
    **dict.fromkeys(("us", "bytes", "flops"), _NUMBER),
    **dict.fromkeys(("rivals", "eager_us", "error"), _FIGURES),
    "calls": _TEXTS,
    "missing": _TEXTS,
    "spread_us": _PAIRS,
    "ceiling_share": (*_NUMBER, type(None)),
    "cold": bool,
}
_WORKLOAD = {
    "tokens_per_second": _SIDES,
    "busy_us_per_token": _SIDES,
    "spread": {"stock": [_NUMBER], "ours": [_NUMBER]},
    "our_kernels": {"ours": _FIGURES},
}
_ROWS: dict[str, Any] = {
    "engine": {
        "op": str,
        "layers": int,
        "agreement": dict.fromkeys(("prefill", "decode", "stock", "spread"), _NUMBER),
        "workloads": {str: _WORKLOAD},
    },
    "perplexity": {
        **dict.fromkeys(("op", "by"), str),
        **dict.fromkeys(("perplexity", "weight_bytes", "cache_bytes_per_token", "tokens"), _NUMBER),
        "checks": _PAIRS,
    },
}
_MORE: dict[str, dict[str, Any]] = {"engine": {}, "perplexity": {"model": str}}


def check(run: Any, kind: str) -> None:
    """Raise a `ValueError` that names the first key that is missing or wrong."""
    row = _ROWS.get(kind, _CASE)
    shape = {
        **dict.fromkeys(("gpu", "commit", "date"), str),
        **_MORE.get(kind, {"ceilings": _FIGURES}),
        "versions": {str: (str, type(None))},
        "rows": [row],
        "sweep": [row],
        "failures": [dict.fromkeys(("op", "case", "reason"), str)],
    }
    _match(run, shape, "")

    for case in run["rows"] + run["sweep"] if row is _CASE else ():
        for side, us in {"ours": case["us"], **case["rivals"]}.items():
            if not (us > 0 and len(case["spread_us"].get(side, ())) == 2):
                name = f"{case['op']} {case['case']}"

                raise ValueError(f"`{side}` of `{name}` must have a positive time and a spread")


def _match(value: Any, shape: Any, where: str) -> None:
    if not isinstance(value, type(shape) if isinstance(shape, dict | list) else shape):
        raise ValueError(f"`{where}` cannot be {value!r:.40}")

    if isinstance(shape, list):
        for index, item in enumerate(value):
            _match(item, shape[0], f"{where}[{index}]")
    elif isinstance(shape, dict):
        for key, inner in (dict.fromkeys(value, shape[str]) if str in shape else shape).items():
            place = f"{where}.{key}".lstrip(".")

            if key not in value:
                raise ValueError(f"`{place}` is missing")

            _match(value[key], inner, place)
