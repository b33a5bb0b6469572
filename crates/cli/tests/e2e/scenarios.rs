//! The C scenarios in `tests/c`, each on shared memory, on TCP, on both mixed, and on the bridge.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{
    HEADERS, LIBRARY, OPTIMISED_LIBRARY, Outcome, RIPSTOP, artifact, command, have, run, source,
};

#[allow(dead_code)]
#[path = "../../../ofi/src/info/table.rs"]
mod table;

/// The library's table of capabilities, as a C header.
fn offerings() -> String {
    let rows: String =
        table::OFFERINGS.iter().map(|it| format!("{{{}, {}ull}},", it.endpoint_type, it.caps)).collect();
    let offered = |cap: u64| table::OFFERINGS.iter().any(|it| it.caps & cap != 0);
    let each: String = ripstop_abi::CAPABILITIES
        .iter()
        .filter(|it| offered(it.1))
        .map(|(name, _)| format!("X({name}) "))
        .collect();
    let own = table::NEEDS_OWN_RECEIVES;
    format!(
        "#define OFFERINGS {rows}\n#define EACH_CAPABILITY(X) {each}\n#define NEEDS_OWN_RECEIVES {own}ull\n"
    )
}

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    artifact("scenarios", |out| {
        let files = fs::read_dir(source("c")).unwrap().map(|entry| entry.unwrap().path());
        let mut compiler = command("cc");
        compiler.args(["-O1", "-g", "-pthread", "-Wall", "-Wextra", "-Werror"]);
        compiler.args(["-Wno-unused-result", "-Wno-unused-value", "-Wno-int-in-bool-context"]);
        compiler.args(files.filter(|file| file.extension().is_some_and(|extension| extension == "c")));
        fs::write(out.with_file_name("offerings.h"), offerings()).unwrap();
        compiler.arg("-I").arg(out.parent().unwrap());
        run(compiler.arg(&*LIBRARY).arg("-o").arg(out)).success();
    })
});

/// The scenario that the tests of MPI play against a job.
pub const INTRUDER: &str = "another_user_tries_the_ports_that_it_is_given";

fn program() -> Command {
    program_in(
        &std::env::var("RIPSTOP_TEST_WRAPPER").unwrap_or_default().split_whitespace().collect::<Vec<_>>(),
    )
}

pub fn program_in(wrapper: &[&str]) -> Command {
    let mut command = command("env");
    command.args(wrapper).arg(&*PROGRAM);
    command.envs(std::env::vars().filter(|(name, _)| name == "RIPSTOP_TEST_STRIDE"));
    command.env("LD_LIBRARY_PATH", LIBRARY.parent().unwrap());
    command
}

fn play(name: &str, paths: &str, needs: &[&str]) {
    play_on(|| &LIBRARY, name, paths, needs);
}

fn play_on(library: fn() -> &'static PathBuf, name: &str, paths: &str, needs: &[&str]) {
    let vendors = crate::mpi::stock();
    if have(&["cc", HEADERS]) && have(needs) && (paths != "bridge" || have(&[vendors.to_str().unwrap()])) {
        let mut program = program();
        program.env("LD_LIBRARY_PATH", library().parent().unwrap());
        if paths == "bridge" {
            program.env("RIPSTOP_BRIDGE", "tcp").env("RIPSTOP_BRIDGE_LIBRARY", vendors);
            program.env("RIPSTOP_TEST_DIVISOR", "10");
        }
        let outcome = run(program.args([name, paths])).success();
        assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
    }
}

/// `RIPSTOP_TEST_STOCK` names another libfabric for the stock peers. Returns the log, unless the test is skipped.
fn play_beside_stock(name: &str) -> Option<Outcome> {
    let stock = std::env::var_os("RIPSTOP_TEST_STOCK").map_or_else(crate::mpi::stock, PathBuf::from);
    (cfg!(feature = "stock") && have(&["cc", HEADERS, "root", "nft", stock.to_str().unwrap()])).then(|| {
        let mut program = program();
        program.env("RIPSTOP_TEST_STOCK", stock).env("RIPSTOP_SUMMARY", "1").env("RIPSTOP", RIPSTOP);
        let outcome = run(program.args([name, "mixed"])).success();
        assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
        outcome
    })
}

#[test]
fn the_summary_tells_stock_peers_from_others() {
    if let Some(outcome) = play_beside_stock("one_endpoint_has_stock_peers_and_its_own_kind") {
        let [stock, tcp, shm] = ["stock", "tcp", "shm"].map(|path| outcome.summary(path));
        // Only ripstop's end of a link to stock has a line. All that is sent is echoed.
        assert_eq!((stock[0], stock[1], stock[2]), (1, 2, stock[3]), "{}", outcome.stderr);
        assert!(stock[2] > 8 << 20 && tcp[2] > 8 << 20 && shm[2] > 8 << 20, "{}", outcome.stderr);
    }
}

#[test]
fn the_doctor_and_top_name_a_stock_peer() {
    if let Some(Outcome { stdout, .. }) = play_beside_stock("the_commands_are_pointed_at_a_stock_peer") {
        assert!(stdout.contains("is an endpoint of stock libfabric's tcp"), "{stdout}");
        assert!(stdout.contains(" 1 stock "), "{stdout}");
    }
}

#[test]
fn the_log_names_what_a_refused_peer_speaks() {
    if let Some(Outcome { stderr, .. }) = play_beside_stock("other_stock_peers_are_turned_away") {
        for line in [
            "refused 127.0.0.1: it speaks stock libfabric's tcp;ofi_rxm",
            "cannot link to 127.0.0.1:7001: it speaks stock libfabric's tcp;ofi_rxm",
            "stock libfabric's tcp, which has no keys",
            "stock libfabric's tcp, which is taken only under the provider name tcp",
        ] {
            assert!(stderr.contains(line), "no \"{line}\" in:\n{stderr}");
        }
    }
}

#[test]
fn the_log_names_the_setting_that_a_private_endpoints_stock_peers_need() {
    if let Some(Outcome { stderr, .. }) =
        play_beside_stock("a_private_endpoint_dials_stock_peers_and_takes_no_dial_of_theirs")
    {
        let lines = || stderr.lines().filter(|line| line.contains("RIPSTOP_PUBLIC=1"));
        assert!(
            lines().any(|it| it.contains("refused")) && lines().any(|it| it.contains("has dialled")),
            "{stderr}"
        );
    }
}

#[test]
fn encrypted_links_carry_everything_and_outlive_their_paths() {
    if have(&["cc", HEADERS, "root", "ip", "nft", "ss", "tc"]) {
        for name in [
            "every_size_arrives",
            "every_kind_of_operation_goes_on_through_resets",
            "a_closing_endpoint_resumes_to_deliver_what_it_owes",
            "a_link_moves_to_another_network_and_back",
            "a_long_transfer_uses_every_network_that_the_user_has_named",
        ] {
            run(program().env("RIPSTOP_ENCRYPT", "1").args([name, "tcp"])).success();
        }
    }
}

/// All its data arrives, by the control socket, so only the checks of the path can fail a scenario.
#[test]
fn a_vendor_that_never_sends_fails_the_scenarios() {
    let vendors = crate::mpi::stock();
    if have(&["cc", HEADERS, vendors.to_str().unwrap()]) {
        let mute = artifact("mute.so", |out| {
            let mut compiler = command("cc");
            compiler.args(["-O1", "-Wall", "-Werror", "-shared", "-fPIC", &format!("-DVENDOR={vendors:?}")]);
            run(compiler.arg(source("mute.c")).arg("-o").arg(out)).success();
        });
        let fails = |name: &str, patience: &str, complaint: &str| {
            let mut program = program();
            program.env("RIPSTOP_BRIDGE", "tcp").env("RIPSTOP_BRIDGE_LIBRARY", &mute);
            let outcome = run(program.env("RIPSTOP_TEST_PATIENCE", patience).args([name, "bridge"]));
            assert!(outcome.code == Some(1) && outcome.stderr.contains(complaint), "{outcome:?}");
        };
        fails("a_fence_holds_a_write_behind_a_long_read", "60", "not carried");
        // Its first wait is that for its link to be warm.
        fails("an_endpoint_reaches_itself", "1", "carrier.c:");
    }
}

#[test]
fn an_empty_poll_takes_no_more_instructions_with_more_endpoints() {
    if have(&["cc", HEADERS, "valgrind"]) {
        let instructions = |endpoints: &str| -> u64 {
            let mut valgrind = command("valgrind");
            valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
            valgrind.arg("--toggle-collect=read_an_empty_queue").arg(&*PROGRAM);
            valgrind.env("LD_LIBRARY_PATH", LIBRARY.parent().unwrap()).env("QUEUE_ENDPOINTS", endpoints);
            let report =
                run(valgrind.args(["idle_endpoints_leave_their_queue_empty", "shm"])).success().stderr;
            report.split_once("Collected :").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        let (few, many) = (instructions("20"), instructions("120"));
        assert!(many < 2 * few, "{few} with 20 endpoints, and {many} with 120");
    }
}

macro_rules! scenarios {
    (on_every_path { $($each:ident)* } with_standby { $($served:ident)* } on_shm { $($local:ident)* } once { $($once:ident)* } optimised { $($fast:ident)* } in_namespaces { $($apart:ident)* } beside_stock { $($mixed:ident)* } with_a_device { $($verbs:ident)* }) => {
        $(mod $each {
            #[test]
            fn shm() {
                super::play(stringify!($each), "shm", &[]);
            }

            #[test]
            fn tcp() {
                super::play(stringify!($each), "tcp", &[]);
            }

            #[test]
            fn mixed() {
                super::play(stringify!($each), "mixed", &[]);
            }

            #[test]
            fn bridge() {
                super::play(stringify!($each), "bridge", &[]);
            }
        })*

        $(#[test]
        fn $served() {
            for paths in ["shm", "tcp"] {
                play(stringify!($served), paths, &[]);
            }
        })*

        $(#[test]
        fn $local() {
            play_on(|| &OPTIMISED_LIBRARY, stringify!($local), "shm", &[]);
        })*

        $(#[test]
        fn $once() {
            play(stringify!($once), "mixed", &[]);
        })*

        $(#[test]
        fn $fast() {
            for paths in ["shm", "tcp", "bridge"] {
                play_on(|| &OPTIMISED_LIBRARY, stringify!($fast), paths, &[]);
            }
        })*

        $(#[test]
        fn $apart() {
            play(stringify!($apart), "mixed", &["root", "ip", "nft", "ss", "tc"]);
        })*

        $(#[test]
        fn $mixed() {
            play_beside_stock(stringify!($mixed));
        })*

        #[test]
        fn none_is_left_out() {
            if have(&["cc", HEADERS]) {
                let listed = BTreeSet::from([INTRUDER, $(stringify!($each),)* $(stringify!($served),)* $(stringify!($local),)* $(stringify!($once),)* $(stringify!($fast),)* $(stringify!($apart),)* $(stringify!($mixed),)* $(stringify!($verbs),)*]);
                // For scripts/rdma-tests.
                let in_guest = [$(stringify!($each),)* $(stringify!($verbs),)*].join("\n");
                artifact("scenarios-for-verbs", |out| fs::write(out, in_guest).unwrap());
                artifact("scenarios-for-any-path", |out| fs::write(out, [$(stringify!($each),)*].join("\n")).unwrap());
                assert_eq!(run(&mut program()).success().stdout.lines().collect::<BTreeSet<_>>(), listed);
            }
        }
    };
}

scenarios! {
    on_every_path {
        work_that_has_been_due_starts_in_order_whatever_its_kind
        a_poll_set_names_what_has_news
        a_connection_that_speaks_after_its_endpoint_has_closed_harms_no_other
        a_wait_set_sleeps_until_any_of_its_objects_has_news
        counters_and_queues_may_be_bound_after_enabling
        an_alias_has_default_flags_of_its_own
        a_named_address_vector_is_shared_between_processes
        triggered_sends_leave_in_the_order_of_their_thresholds
        a_triggered_operation_ends_once_however_it_goes
        every_one_sided_call_can_wait_for_a_trigger
        deferred_work_counts_reports_and_can_be_taken_back
        threads_on_contexts_reach_every_context_of_a_peer
        contexts_share_one_port_and_serve_a_plain_peer
        closing_a_context_gives_its_buffers_back_and_spares_the_other_side
        a_dead_peer_fails_the_receives_that_name_it_whichever_contexts_it_used
        every_size_arrives
        a_buffer_that_is_sent_again_arrives_with_every_change
        ipv6_works
        the_aliases_carry_traffic
        an_endpoint_reaches_itself
        wildcards_take_messages_in_order
        peek_claim_and_discard
        a_short_receive_is_truncated
        multi_receive_packs_messages
        a_directed_receive_takes_only_its_peer
        completion_levels_wait_for_what_they_name
        delivery_is_acknowledged_though_the_usual_reply_never_comes
        many_receives_match_in_any_order
        reads_see_earlier_writes_in_every_mr_mode
        a_fence_holds_a_write_behind_a_long_read
        counters_rise_once_for_each_call
        a_wait_on_a_counter_reports_an_earlier_error_unless_the_program_knows_of_it
        every_atomic_computes_what_c_does
        long_doubles_keep_their_precision_and_are_compared_by_value
        a_bad_key_fails_alone_and_leaks_nothing
        two_peers_flood_each_other_with_reads
        an_access_of_several_segments_is_one_operation
        one_bad_segment_fails_its_whole_access_and_no_other
        an_access_of_several_segments_is_cancelled_and_fenced_whole
        a_region_of_several_segments_is_one_run_of_bytes
        a_peer_reaches_any_address_and_gets_an_error_where_there_is_no_memory
        a_write_follows_a_long_read_if_that_size_is_asked_to_be_ordered
        injects_are_as_long_as_was_asked_for
        a_datagram_endpoint_reads_and_writes
        a_dead_peer_ends_every_operation_once
        a_send_to_nobody_ends_in_an_error
        a_failure_that_is_cancelled_unread_reads_as_a_cancel
        a_successor_is_reached_at_the_old_address
        a_client_is_killed_under_open_reads
        either_side_dies_at_each_step_of_a_rendezvous
        a_goodbye_keeps_receives_and_a_death_fails_them
        closing_or_exiting_loses_nothing_that_was_sent
        a_burst_arrives_though_its_sender_never_calls_again
        a_forked_child_neither_harms_links_nor_hides_a_death
        cancel_needs_no_help_from_a_stopped_peer
        a_cancelled_receive_leaves_its_message_to_the_next
        a_matched_receive_finishes_and_keeps_its_place
        a_matched_receive_ends_when_its_sender_is_lost_or_removed
        removing_an_address_spares_a_receive_from_anybody
        a_reply_needs_no_second_call_of_its_sender
        a_first_message_needs_no_receive
        queued_injects_arrive_whatever_their_sender_does_next
        an_inject_arrives_though_its_sender_never_calls_to_finish_the_handshake
        two_peers_close_on_each_others_injects
        a_slow_receiver_serves_its_senders_in_turn
        departed_peers_messages_keep_nobody_out_and_are_kept
        a_send_follows_a_long_read_if_that_order_is_asked_for
        a_region_closes_under_a_transfer
        an_endpoint_closes_with_transfers_open
        a_storm_of_dials_with_a_third_dying
        a_server_stays_level_as_clients_come_and_go
        a_flood_is_held_back_and_arrives_in_order
        stopped_receivers_do_not_hold_up_another
        two_sides_that_dial_together_keep_one_link
        hundreds_of_endpoints_share_a_queue_and_a_vector
        an_ordinary_user_talks_all_to_all_with_few_descriptors
        running_out_of_descriptors_heals_by_itself
        a_peer_that_cannot_map_our_memory_gets_tcp_or_an_error
        unread_completions_hold_back_posts_peers_and_new_endpoints
        sread_sleeps_and_misses_nothing
        a_busy_link_hides_no_other_peer_and_not_its_own_end
        a_link_that_has_been_busy_wakes_a_sleeper_for_a_few_bytes
        the_wait_descriptor_is_ready_just_when_there_is_work
        another_thread_can_end_a_wait
        automatic_progress_serves_a_passive_target
        threads_share_every_object
        data_calls_that_overlap_take_turns
        control_calls_reach_an_endpoint_that_another_thread_polls
        endpoints_on_one_queue_are_read_in_turn
        endpoints_take_shared_receives_in_turn
        an_idle_endpoint_among_many_misses_nothing
        the_library_is_a_quiet_guest
        rma_needs_no_access_to_other_processes
        strangers_are_dropped_and_delay_nobody
        a_send_to_a_stranger_ends_in_an_error
        only_a_peer_with_the_key_gets_in
        a_peer_that_stalls_in_the_handshake_is_not_condemned
        a_stopped_peer_with_full_buffers_is_not_dead
        every_offer_opens_and_carries_traffic
        objects_close_in_any_order
        every_capability_works_in_combination
        a_connection_carries_its_data_and_every_operation
        a_request_that_is_not_accepted_is_refused
        a_dead_peer_ends_its_connection_and_every_operation
        shutdown_cancels_what_is_open_and_loses_nothing_that_was_sent
        a_passive_endpoint_checks_the_key_and_wakes_its_descriptor
        requests_beyond_the_backlog_wait_their_turn
        endpoints_share_their_receives
        a_datagram_is_sent_whatever_its_peer_does
        an_endpoint_takes_the_name_that_it_is_given
        a_post_that_promises_more_arrives_though_none_follows
        a_region_counts_the_writes_that_change_it
        a_closed_region_is_closed_on_every_endpoint
        a_child_gets_errors_from_its_parents_endpoint_and_leaves_it_unharmed
        a_message_that_follows_a_restart_reaches_the_new_endpoint
    }
    with_standby {
        endpoints_that_owe_each_others_contexts_injects_both_close
        deferred_work_goes_on_while_its_program_is_away
        private_names_are_inserted_together_and_looked_up_whole
        a_passive_endpoint_is_private_too
        a_computing_target_serves_handshakes_reads_writes_and_atomics
        long_messages_move_while_both_programs_compute
        a_program_is_served_after_a_timeout_or_a_signal_has_ended_its_wait
        a_flood_of_messages_takes_little_of_a_computing_programs_memory
        a_computing_program_takes_all_that_a_closing_peer_has_sent
        a_program_that_computes_with_no_traffic_is_never_woken
    }
    on_shm {
        a_cancel_takes_a_buffer_back_from_a_reader_that_is_held_up
        a_long_message_is_read_in_pieces_and_can_be_cancelled_between_them
        in_an_exchange_both_sides_read_in_place_at_once
        closing_takes_a_buffer_back_from_a_stopped_reader
        a_cancel_waits_for_a_copy_that_the_kernel_has_begun
        messages_are_copied_twice_where_they_cannot_be_read_in_place
        a_buffered_message_is_copied_by_the_time_its_post_returns
    }
    once {
        closing_a_context_does_not_count_its_deferred_work
        a_wait_set_does_not_take_the_wake_ups_of_its_objects
        processes_that_make_and_fill_one_vector_at_once_agree_on_it
        contexts_are_offered_unasked_only_where_they_do_no_harm
        a_private_endpoint_lets_in_only_those_who_have_its_name
        a_stranger_that_guesses_region_keys_is_cut_off
        a_first_inject_to_a_public_endpoint_survives_its_sender
        dials_that_wait_for_an_address_check_hold_few_descriptors_and_all_get_through
        a_send_that_is_retried_at_once_waits_for_its_peers_return
        getinfo_lists_ripstop_and_then_its_aliases
        what_is_not_built_is_not_offered
        a_program_chooses_its_shm_name
        sockets_takes_a_vector_with_room_for_receive_contexts
        a_key_file_is_the_same_key_however_it_is_saved
        a_peer_with_the_old_key_gets_in_until_that_is_dropped
        the_peer_timeout_is_ten_minutes_unless_set_in_any_unit
        a_range_of_ports_means_what_it_does_to_libfabric
        the_providers_of_old_job_scripts_carry_traffic
        a_send_after_a_read_is_not_said_to_be_ordered_unasked
        old_callers_have_short_structures
        bad_arguments_are_errors
        the_log_goes_to_the_callers_own
        variadic_calls_format_their_arguments
        a_squatter_that_never_accepts_costs_only_the_shared_memory
        unread_completions_hold_back_a_shared_receive_context
        unread_completions_close_a_multi_receive_buffer
        a_full_table_holds_back_only_its_own_kind_and_its_own_peer
        stopped_peers_hold_their_shares_of_the_queued_injects
        two_floods_pass_a_barrier_before_any_is_received
        a_receiver_with_little_memory_holds_its_peer_back
        posts_fail_when_memory_runs_out_and_all_that_was_accepted_ends
        region_counters_forget_closed_endpoints
        a_signal_ends_the_wait_of_its_own_thread
        idle_endpoints_leave_their_queue_empty
        a_few_last_injects_survive_an_exit_that_runs_no_handler
        exit_waits_for_stopped_peers_together
        regions_take_no_more_memory_with_more_endpoints
        device_memory_is_refused
        missing_memory_is_found_on_an_old_kernel_and_under_an_emulator
        hints_that_stock_meets_are_met
        registering_and_inserting_fail_when_memory_runs_out
        an_unreadable_buffer_fails_only_its_own_operation
        an_unwritable_buffer_fails_only_its_own_operation
        the_reply_to_a_long_message_takes_its_acknowledgement_along
        a_write_that_the_kernel_refuses_ends_the_link_at_both_ends
        a_child_opens_its_own_endpoint_on_its_parents_domain
        fork_beside_threads_in_the_library_leaves_a_child_that_works
        a_process_ends_with_its_own_last_thread
        exit_from_a_signal_handler_does_not_hang
        two_processes_that_exit_with_full_sockets_do_not_wait_for_each_other
        without_memfd_create_local_peers_use_tcp
        under_a_low_limit_on_file_sizes_local_peers_use_tcp
        a_neighbour_takes_little_address_space
        a_flood_of_writes_with_data_waits_for_a_computing_program
        manual_progress_leaves_a_computing_program_alone
        nothing_is_served_once_the_program_has_exited
    }
    optimised {
        no_call_needs_more_than_4_kib_of_stack
    }
    in_namespaces {
        an_endpoint_is_public_if_its_address_can_be_built
        a_private_name_leads_to_no_stranger_that_has_taken_the_port
        nobody_takes_the_messages_of_an_address_that_another_holds
        an_impostor_that_hangs_up_at_once_leaves_no_message_and_fails_no_receive
        a_dialer_whose_address_leads_to_another_service_is_let_in
        the_shm_alias_takes_only_its_own_user_even_without_shared_memory
        a_capture_holds_no_secret_and_with_encryption_no_payload
        a_connections_data_is_encrypted_too
        an_encrypted_record_that_is_altered_repeated_or_cut_is_sent_again
        a_dial_that_is_repeated_from_a_capture_is_refused
        an_endpoint_that_encrypts_links_to_none_that_does_not
        the_shm_alias_takes_no_other_user
        tunnels_and_bridges_rank_last
        a_passive_endpoint_with_no_host_listens_on_every_interface
        an_endpoint_on_a_wildcard_address_answers_on_every_interface
        interfaces_are_chosen_by_names_prefixes_and_subnets
        a_dial_leaves_from_the_address_that_the_program_chose
        a_silent_host_times_out_and_comes_back
        every_kind_of_operation_goes_on_through_resets
        memory_that_is_given_back_in_an_outage_is_not_sent_again
        a_closing_endpoint_resumes_to_deliver_what_it_owes
        both_ends_hear_of_messages_that_were_lost_with_a_link
        a_busy_peer_whose_listen_queue_is_full_is_waited_for
        a_peer_that_cannot_be_dialled_is_still_found_dead
        a_link_moves_to_another_network_and_back
        a_link_moves_between_networks_that_have_only_ipv6
        a_link_stays_off_a_network_that_passes_only_handshakes
        a_link_waits_out_a_firewall_that_rejects_everything
        a_network_that_the_user_has_left_out_is_not_used
        whoever_answers_on_another_network_must_be_the_peer
        an_endpoint_behind_a_nat_is_reached_at_what_it_advertises
        a_connection_leaves_from_the_port_that_the_program_chose
        a_long_transfer_uses_every_network_that_the_user_has_named
        ranks_with_few_descriptors_stay_on_shared_memory
    }
    beside_stock {
        one_endpoint_has_stock_peers_and_its_own_kind
        a_stock_peers_messages_are_received_in_any_order
        completion_levels_hold_toward_a_stock_peer
        stock_peers_read_and_write_in_both_directions
        stock_peers_take_and_make_accesses_of_several_segments
        long_injects_reach_a_stock_peer
        nothing_follows_a_stock_peers_bad_key
        a_dead_stock_peer_ends_every_operation_once
        a_peer_restarts_on_either_library
        a_cancel_needs_no_help_from_a_stopped_stock_peer
        a_stock_peer_and_we_dial_together
        a_stock_peers_flood_is_held_back
        a_first_inject_reaches_a_stock_peer_though_we_close_at_once
        a_first_inject_reaches_either_kind_of_peer_though_no_handler_runs
        an_inject_that_is_put_off_still_hears_of_a_refusal
        a_connection_is_made_with_a_stock_peer_either_way
        a_stock_peers_silent_host_times_out
        a_peer_behind_a_firewall_is_not_dialled
        completions_name_peers_by_their_user_ids
        other_stock_peers_are_turned_away
        a_private_endpoint_dials_stock_peers_and_takes_no_dial_of_theirs
        a_stock_peer_does_not_displace_a_link_that_works
        the_commands_are_pointed_at_a_stock_peer
    }
    with_a_device {
        a_short_message_is_one_request_and_no_registration
        a_long_transfer_between_regions_is_not_copied
        a_stream_between_buffers_in_use_is_not_copied_and_waits_for_no_receive
        a_transfer_uses_the_pages_that_are_now_at_its_address
        verbs_is_chosen_unasked_where_both_ends_have_it
        regions_are_read_and_written_while_their_owner_is_stopped
        an_offloaded_access_that_is_denied_fails_alone
        closing_a_region_stops_an_offloaded_write
        an_offloaded_write_lands_once_though_its_queue_pair_is_lost
        messages_and_counters_follow_writes_that_could_be_offloaded
        a_read_passes_a_message_unless_that_order_is_asked_for
        little_lockable_memory_means_smaller_pools_or_tcp
        a_partition_is_used_if_the_port_is_in_it
        a_link_resumes_after_its_queue_pair_has_failed
        a_storm_frees_every_queue_pair_and_registration
    }
}
