"""Which tests `make test` leaves to `make test-slow`, and the time limit of a CI run."""

import os
import time

import pytest

# The quickest come first, so that a run with a deadline covers as much as it can.
SLOW = [
    "bus/test_links.py",
    "privacy/test_policy.py",
    "training/test_strategies.py",
    "concepts/test_groups.py",
    "hub/test_site_reads.py",
    "hub/test_partial_results.py",
    "privacy/test_gradient_inference.py",
    "training/test_workflow.py",
    "evaluation/test_groups.py",
    "evaluation/test_decision.py",
    "evaluation/test_pooled.py",
    "evaluation/test_whole_runs.py",
    "evaluation/test_tasks.py",
    "confounding/test_runs.py",
    "provenance/test_scores.py",
    "labels/test_runs.py",
    "training/test_site_worth.py",
    "run_folder/test_old_folders.py",
    "kube/test_operator.py",
    "kube/test_upgrades.py",
    "privacy/test_secure_sum.py",
    "privacy/test_traffic.py",
    "kube/test_charts.py",
    "hub/test_full_store.py",
    "run_folder/test_private.py",
    "provenance/test_findings.py",
    "cli/test_messages.py",
    "kube/test_whole_run.py",
    "models/test_sam2.py",
    "concepts/test_pool.py",
    "site/test_models.py",
    "console/test_local_runs.py",
    "drift/test_runs.py",
    "later/test_going_on.py",
    "later/test_commands.py",
    "later/test_at_a_hub.py",
    "end_to_end/test_python.py",
    "end_to_end/test_tasks.py",
    "volumes/test_runs.py",
    "own_code/test_runs.py",
    "own_code/test_flower.py",
    "shortcuts/test_runs.py",
    "durability/test_restored_hub.py",
    "hub/test_orders.py",
    "concepts/test_patches.py",
    "concepts/test_zebra.py",
    "end_to_end/test_owners.py",
    "end_to_end/test_sites.py",
    "end_to_end/test_report.py",
    "privacy/test_defaults.py",
    "end_to_end/test_provenance.py",
    "end_to_end/test_consortium.py",
    "training/test_mishaps.py",
    "run_folder/test_digests.py",
    "run_folder/test_stopped.py",
    "release/test_hub.py",
    "end_to_end/test_manual.py",
    "console/test_browser.py",
    "end_to_end/test_tutorials.py",
    "concepts/test_other_tasks.py",
    "concepts/test_planted.py",
    "shortcuts/test_marks.py",
    "end_to_end/test_deep_images.py",
    "end_to_end/test_hub_troubles.py",
    "release/test_run_folders.py",
    "concepts/test_differences.py",
    "end_to_end/test_interruptions.py",
    "concepts/test_workflow.py",
    "privacy/test_whole_runs.py",
    "end_to_end/test_run.py",
    "end_to_end/test_hub.py",
    "end_to_end/test_hospitals.py",
    "end_to_end/test_demo.py",
    "chaos/test_chaos.py",
]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    places = {config.rootpath / "tests" / name: place for place, name in enumerate(SLOW, 1)}
    for item in items:
        if item.path in places:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: places.get(item.path, 0))


@pytest.hookimpl(tryfirst=True)  # before its fixtures are set up
def pytest_runtest_setup(item):
    deadline = float(os.environ.get("FEDCORE_TEST_DEADLINE", "inf"))
    if item.get_closest_marker("slow") and time.time() > deadline:
        pytest.skip('NOT RUN, as this machine reached FEDCORE_TEST_DEADLINE. Run it with "make test-slow".')
