from fedcore.analyses.census.section import by_site, warnings


def step(key, counted, missing=()):
    reasons = dict.fromkeys(missing, "It was offline.")
    return {"step": key, "sites": counted, "missing": list(missing), "rejected": [], "reasons": reasons}


def test_a_round_that_was_started_afresh_counts_once_by_its_last_try():
    steps = [step("train.1.fit", ["a"], missing=["b"]), step("train.1.fit.again-2", ["a", "b"])]
    assert [dict(+record.trained) for record in by_site(steps).values()] == [{True: 1}, {True: 1}]
    assert warnings(steps) == []
