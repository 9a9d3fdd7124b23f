"""Those tests of `on_redis` that ask nothing of the server itself, run on a file."""

import pytest
import test_bulk
import test_command
import test_faults
import test_large_objects
import test_process_life
import test_stored_data
import test_wake_ups
from servers import LEASE_MS

import aioflow

pytestmark = [pytest.mark.real_time, pytest.mark.slow]
TESTS = {
    test_bulk: [
        "test_a_borrower_leaves_waiting_readers_their_share",
        "test_elements_before_an_unreadable_one_come_out_first",
        "test_a_full_sink_takes_what_fits_and_the_rest_goes_back",
    ],
    test_command: [
        "test_looking_changes_nothing",
        "test_dead_letters_are_shown_requeued_and_guarded",
        "test_watch_shows_rates_until_ctrl_c",
        "test_retries_that_fall_due_with_no_client_are_shown",
        "test_ls_shows_what_is_delayed_and_how_old_the_backlog_is",
        "test_what_falls_due_or_expires_with_no_client_is_shown",
        "test_holders_are_named",
        "test_subscriptions_are_listed_shown_requeued_and_deleted",
        "test_export_serves_the_present_state",
    ],
    test_faults: [
        "test_what_a_killed_waiter_was_granted_comes_back",
        "test_receiver_killed_in_mid_round_is_replaced",
        "test_client_that_stalls_past_its_lease_is_told_and_carries_on",
        "test_leaving_the_block_fails_its_calls_and_closes_nothing",
        "test_survivor_that_keeps_blocking_its_loop_still_reaps_the_dead",
    ],
    test_large_objects: [
        "test_cancelling_close_reports_every_key_once",
        "test_clear",
        "test_close_ends_many_waiting_calls",
        "test_one_write_wakes_many_readers_in_their_order",
        "test_new_room_lets_many_writers_in",
        "test_counts_include_all_that_happened_while_no_client_ticked",
    ],
    test_process_life: [
        "test_a_forked_child_is_refused_and_harms_nobody",
        "test_a_cancellation_while_the_block_ends_leaves_nothing_held",
        "test_the_block_waits_for_an_unused_object_that_has_begun_to_leave",
        "test_max_stall_keeps_a_blocked_client_alive_and_no_other",
        "test_new_calls_work_after_a_stall_that_outlasts_the_lease",
        "test_a_handle_under_another_loop_names_the_loop_and_the_cure",
        "test_a_holders_death_is_an_attempt_and_a_waiters_is_not",
    ],
    test_stored_data: ["test_values_come_back_as_they_went"],
    test_wake_ups: [
        "test_a_waiting_read_needs_no_tick_and_is_served_once",
        "test_a_lease_is_not_begun_before_the_server_knows",
        "test_a_wake_up_that_waited_out_a_stall_gives_nothing",
    ],
}
globals().update({name: getattr(module, name) for module in TESTS for name in TESTS[module]})
spawn, spawn_command, command = test_faults.spawn, test_command.spawn_command, test_command.command


@pytest.fixture
def server(sqlite_file):
    return sqlite_file


@pytest.fixture
def shared_server(sqlite_file):
    return sqlite_file


@pytest.fixture
async def backend(server, request):
    has_long_lease = request.function.__module__ in ("test_bulk", "test_large_objects")
    async with aioflow.connect(
        server.url, lease_ms=10_000 if has_long_lease else LEASE_MS
    ) as backend:
        yield backend
