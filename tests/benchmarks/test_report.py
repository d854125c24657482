from benchmarks import report, results, tables


def test_the_docs_hold_the_committed_results():
    for page, text in report.updated_pages().items():
        assert page.read_text(encoding="utf-8") == text, "run python -m benchmarks.report"


def test_the_summary_of_a_gpu_run(tmp_path):
    file, attention = tmp_path / "results.jsonl", {"op": "attention", "passes": "both"}
    results.append(file, {"stage": "build", "outcome": "passed"})
    results.append(file, {"machine": "A GPU", "device": "cuda", "copy_gb_per_second": 100})
    for size, dtype, seconds in [
        ("8x512x512", "bfloat16", {"fused": 9}),  # Measured again below.
        ("8x512x512", "bfloat16", {"fused": 1, "published": 10, "compiled": 2, "flex": 3}),
        ("1x2048x2048", "bfloat16", {"fused": 2, "published": None, "compiled": 16}),
        ("8x256x256", "bfloat16", {"fused": 1, "compiled": 100}),
        ("8x512x512", "float32", {"fused": 1, "compiled": 100}),
    ]:
        for rival, time in seconds.items():
            figures = {"seconds": time, "peak_bytes": 0} if time else {"out_of_memory": True}
            if time and rival != "fused":
                ratio = time / seconds["fused"]
                figures |= {
                    "ours_seconds": seconds["fused"],
                    "ratios": [ratio - 1, ratio, 2 * ratio],
                }
            identity = {"input": size, "dtype": dtype, "rival": rival}
            results.append(file, attention | identity | figures)
    rows = results.read(file)
    assert tables.summary(rows).endswith("| Attention | 10.0x | 4.0x | 2.00x | 2 |")
    assert "| 1 x 2048 x 2048 | 2,000 | out of memory |" in report.sections(rows)["details"]


def test_without_the_compiled_rival_there_is_no_best_rival():
    row = {"input": "1x512x512", "passes": "both", "run": {"device": "cpu"}, "seconds": 2.14}
    row |= {"ours_seconds": 1, "ratios": [2, 2.14, 2.2]}
    rows = [row | {"op": op, "rival": "published"} for op in ("step", "attention")]
    assert tables.step_summary(rows).endswith("| 2.14x (2.00-2.20) | incomplete |")
    assert tables.summary(rows).endswith("| Attention | 2.14x | incomplete |  | 1 |")
    assert tables.for_the_terminal(rows).count("incomplete") == 3
    rows.append(row | {"op": "step", "rival": "compiled", "ratios": [1, 1.1, 1.2]})
    assert tables.step_summary(rows).endswith("| 1.10x (1.00-1.20) |")


def test_the_benchmarks_import_no_test():
    for path in (results.ROOT / "benchmarks").glob("*.py"):
        assert "from tests" not in path.read_text(encoding="utf-8"), path
