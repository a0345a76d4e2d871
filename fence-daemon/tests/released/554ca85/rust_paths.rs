// Every public item of 554ca85, from its rustdoc JSON. `tests/released/rust_paths.rs` checks them.

released! {
    mod fence_common { LAYOUT_VERSION }
}

released! {
    mod fence_common::automaton { Cells Endpoint MAX_CELLS OTHERWISE PAYLOAD_MASK Roots Ruling
        SETTLED Stance VALUE is_settled pack run step value }
    type Endpoint { fields [address port] }
    type Roots { fields [paths connect listen unix programs words] }
    type Ruling { fields [0] methods [MAX_CLASSES for_path for_peer read write rename stranger
        vouched class] }
    type Stance { variants [Allow Report Stop] }
}

released! {
    mod fence_common::command { ArgumentScan FIRST_WORD Finding MAX_LIST MAX_WORDS NO_RANK Term
        TermScan Words find }
    type ArgumentScan { methods [new] }
    type Finding { fields [rank allowed stopped] methods [NOTHING] }
    type Term { variants [End Word Allow Except(rank) Deny(rank stops)] methods [pack unpack] }
    type TermScan { methods [new] }
    type Words { fields [0] methods [BLOCKS] }
}

released! {
    mod fence_common::maps { AttachMatcher BashSymbols Call Class Control Effect Grant GrantKey
        MAX_ATTACH_RULES MAX_CGROUP_DEPTH MAX_PROCESSES MAX_SESSIONS MAX_SYSCALLS NO_ARGUMENT Name
        Operand Process ProcessFlags SCRATCH_OWNERS SessionFlags SessionRules template_key }
    type AttachMatcher { fields [table root] }
    type BashSymbols { fields [inode last_status command_number executing edited_line] }
    type Call { fields [class named target source flags padding] }
    type Class { fields [0] methods [IGNORED OPEN OPEN_HOW CHANGE RENAME LINK EXEC CONNECT BIND
        LISTEN SEND_TO SEND_MESSAGE SOCKET CLONE IOCTL DANGEROUS IO_URING READ WAIT PRCTL] }
    type Control { fields [generation handover reader_asleep attach_rule_count losses attach_rules
        calls] }
    type Effect { fields [0] methods [NAMES OPENS CLOSES] }
    type Grant { fields [expires effect name] }
    type GrantKey { fields [session peer padding] }
    type Name { fields [length bytes] methods [CAPACITY] }
    type Operand { fields [folder name] }
    type Process { fields [session parent command call leads exits padding flags exe] }
    type ProcessFlags { fields [0] methods [SPAWNER NEWBORN IN_TOOL_CALL READS_COMMANDS FOREIGN
        EXE_CUT NONE has set] }
    type SessionFlags { fields [0] methods [ENFORCING ATTACHED REACHES_SELF MUTES_UNBOUND NONE has
        set] }
    type SessionRules { fields [supervisor lost syscalls bash table roots flags resolver_port
        commands doomed table_length] }
}

released! {
    mod fence_common::note { Note PRCTL_NOTE RESOLVER_ADDRESS Topic }
    type Note { fields [topic number errno effect peer padding name] }
    type Topic { fields [0] methods [AGENT TOOL_CALL LOOKUP GRANT] }
}

released! {
    mod fence_common::offsets { CAST_CALL Offsets }
    type Offsets { fields [task_tgid task_parent task_files task_fs task_mm task_signal task_pid
        signal_live signal_exit_code pid_level pid_numbers mm_exe mm_code mm_arg_start mm_arg_end
        binprm_filename files_table table_size table_files file_path file_mode file_inode
        file_private inode_number fs_root fs_pwd dentry_parent dentry_name mount_public mount_root
        mount_parent mount_point socket_sock sock_family sock_port sock_address4 sock_address6
        sock_peer_pid sock_cgroup unix_peer unix_path unix_address unix_address_length
        unix_address_name cgroup_node cgroup_root cgroup_root_hierarchy node_id register_number
        register_arguments task_compat compat_bit words_type] }
}

released! {
    mod fence_common::record { Header MAX_PATH MAX_RECORD RecordFlags Subject UNKNOWN_STATUS }
    type Header { fields [time session pid parent command call subject flags syscall errno
        exe_length body detail parts padding] }
    type RecordFlags { fields [0] methods [KILLED CUT UNFINISHED RESOLVED ANONYMOUS DOOMED OWN NAMED
        NOBODY UNSENT ARGUMENTS NONE has set] }
    type Subject { fields [0] methods [READ WRITE EXEC FAILED_EXEC EXIT CONNECT LISTEN UNIX_CONNECT
        UNIX_BIND SYSCALL FOREIGN_ABI RAW_SOCKET LOOKUP COMMAND_START COMMAND_MORE COMMAND_END
        ADOPTED REMOVED] }
}

released! {
    mod fence_daemon::api { Activity Server SessionDetail SessionList Synced load_or_create_token
        serve }
    type Activity { methods [open_connections idle_for] }
    type Server { fields [journal metrics sessions unix tcp token activity] }
    type SessionDetail { fields [session expired] }
    type SessionList { fields [sessions next] }
    type Synced { fields [seq] }
}

released! {
    mod fence_daemon::cli { Cli INCONCLUSIVE NOT_STARTED UNUSABLE main }
}

released! {
    mod fence_daemon::cli::options { SessionOptions duration sudo_user variables }
    type SessionOptions { fields [policy workdir home mode user name labels env allow_read
        allow_write allow_connect timeout ephemeral] methods [request] }
}

released! {
    mod fence_daemon::client { Client Filter escape is_unreachable session_path status_of }
    type Client { methods [new socket get_text session sessions sync] }
}

released! {
    mod fence_daemon::config { AttachRule Config NatsConfig StoreConfig }
    type AttachRule { fields [cgroup policy mode workdir home labels place] }
    type Config { fields [version socket socket_group state_dir listen token_file resolver
        policy_dir ring_size store nats attach] methods [token_path secret_files] }
    type NatsConfig { fields [url stream subject host verdicts allowed_reads credentials_file
        token_file ca_file cert_file key_file] methods [servers check] }
    type StoreConfig { fields [max_size max_age] }
}

released! {
    mod fence_daemon::daemon { Options main }
    type Options { fields [on_demand] methods [config_file settings] }
}

released! {
    mod fence_daemon::ephemeral { Applied Change ChangeKind Diff EntryKind Failure OnConflict apply
        diff discard }
    type Applied { fields [complete applied conflicts failures] }
    type Change { fields [path change kind conflict patch] }
    type ChangeKind { variants [Added Modified Deleted] }
    type Diff { fields [changes unreadable] }
    type EntryKind { variants [File Folder Link] }
    type Failure { fields [path reason] }
    type OnConflict { variants [Refuse Skip Overwrite] }
}

released! {
    mod fence_daemon::export { read_fleet run }
}

released! {
    mod fence_daemon::formats { Format }
    type Format { variants [Text Json Junit Sarif] }
}

released! {
    mod fence_daemon::formats::junit { Case Problem Suite write }
    type Case { fields [name seconds problem] }
    type Problem { fields [is_error message lines] }
    type Suite { fields [name cases] }
}

released! {
    mod fence_daemon::formats::sarif { Finding Sarif }
    type Finding { fields [rule about is_warning message file line] }
}

released! {
    mod fence_daemon::host { Foresight HostLinks LoadedPolicy Start as_user file_kind git_dirs
        load_policy }
    type Foresight { fields [policy exe] methods [resolve judge read write connect connect_unix
        connect_host exec starts] }
    type LoadedPolicy { fields [name policy files] }
    type Start { fields [program] }
}

released! {
    mod fence_daemon::host::reach { Identity Reach Secret Tree survey }
    type Identity { fields [uid groups] }
    type Reach { fields [v mode workdir home readable writable private credentials searched gaps
        sockets closed_sockets hosts listen env coverage] }
    type Secret { fields [path kind] }
    type Tree { fields [path exists except] }
}

released! {
    mod fence_daemon::journal { Batch Journal Page Query SessionFilter Subscription }
    type Batch { fields [events sessions cursor urgent done] }
    type Journal { methods [events session find_session sessions unfinished_sessions with_store_loss
        unstored expired subscribe open append flush close cursor trouble set_retention last_seq
        bookmark set_bookmark] }
    type Page { fields [events next] }
    type Query { fields [session kind kinds verdict call command after limit owner
        skip_allowed_reads] methods [of_session kind_mask matches] }
    type SessionFilter { fields [labels state unfinished name owner before limit] methods [matches]
        }
    type Subscription { methods [until_session_ends place next ready] }
}

released! {
    mod fence_daemon::journal::commands { Command CommandList Commands }
    type Command { fields [number parent call text cwd started duration_ms status reads writes execs
        connects violation_count violations] }
    type CommandList { fields [commands missing_events] }
    type Commands { methods [feed finish] }
}

released! {
    mod fence_daemon::judge { Act Attempt Change Judgement Standing UNSENT_CONNECT address_entry
        event_bytes judge path_entry program_entry rejudge }
    type Act { variants [Read(path) Write(path from change) Exec(program invoked argv finding)
        Connect(peer host standing sent) ConnectUnix(name standing) Listen(address) Lookup(name)
        Syscall(name) ForeignAbi RawSocket] }
    type Attempt { fields [act errno killed enforced exe] }
    type Change { variants [Open MakeFolder Remove Rename Link Other] methods [of] }
    type Judgement { fields [verdict outcome rule reason hint ends_session stops] methods [apply] }
    type Standing { variants [Stranger Own Named Nobody] }
}

released! {
    mod fence_daemon::kernel { Control Freed Kernel Lease Logger Ring rules_of }
    type Control { methods [set_reader_asleep losses] }
    type Freed { methods [advance_to] }
    type Kernel { methods [open wake rest remove control rings logger generation misses write_cells
        keys session put_session keep_session remove_session set_attach_rules] }
    type Lease { fields [start length] }
    type Ring { methods [id position end freed fill resume_at peek finished_end skip] }
}

released! {
    mod fence_daemon::kernel::calls { name number table }
}

released! {
    mod fence_daemon::launch { ALREADY_RUNNING connect }
}

released! {
    mod fence_daemon::metrics { Metrics }
    type Metrics { methods [new set_sessions_active set_ring_fill count_lost render] }
}

released! {
    mod fence_daemon::model { Coverage Details EVENT_VERSION End Event ExecReply ExecRequest Kind
        Labels Mode NewSession Outcome Session State Time Verdict result_name }
    type Coverage { variants [Prevented Killed Detected] methods [ALL as_str] }
    type Details { fields [argv from host reason hint own cwd home parent status file line] }
    type End { variants [Exited Stopped Killed Violation Timeout Broken] methods [ALL as_str] }
    type Event { fields [v seq time session kind op target result verdict outcome rule pid ppid exe
        command call count labels truncated unresolved escaped details] methods [details details_mut
        is_violation act refusal] }
    type ExecReply { fields [exit_code stdout stderr violations truncated inconclusive] }
    type ExecRequest { fields [argv stdin cwd env timeout agent] }
    type Kind { variants [Read Write Exec Connect Listen Dns Syscall Command Exit Session Lost]
        methods [ALL as_str] }
    type Mode { variants [Audit Enforce Kill] methods [ALL as_str] }
    type NewSession { fields [name policy policy_text policy_files workdir home mode user labels
        cgroup env inherited_env allow_read allow_write allow_connect timeout ephemeral
        single_command] }
    type Outcome { variants [Allowed Blocked Killed Failed] methods [ALL as_str] }
    type Session { fields [id name state policy mode labels owner user workdir home cgroup attached
        ephemeral started ended end events violations lost unresolved coverage withheld_env control]
        methods [is_inconclusive] }
    type State { variants [Running Frozen Ended] methods [ALL as_str] }
    type Time { fields [0] methods [now] }
    type Verdict { variants [Allow Quiet Violation] methods [ALL as_str] }
}

released! {
    mod fence_daemon::model::text { abridged command_line counted from_bytes printable
        printable_json }
}

released! {
    mod fence_daemon::offline { Before Changes Gap Gaps Judged Options Progress Summary Tally
        read_events read_session read_stream }
    type Before { fields [verdict rule] methods [is_violation] }
    type Changes { fields [new lifted] }
    type Gap { variants [Unparsed CutShort Undecoded CutArguments Unresolved IoUring Unfollowed
        Unordered Remapped Overflow Lost] methods [id meaning] }
    type Gaps { methods [merge is_empty total iter lines events] }
    type Judged { fields [event before policy] }
    type Options { fields [policy workdir home host_links all keep_verdicts progress] methods [new]
        }
    type Progress { fields [done total] }
    type Summary { fields [events violations changes workdir home gaps] }
    type Tally { fields [count places] }
}

released! {
    mod fence_daemon::offline::learn { Learner }
    type Learner { fields [denials] methods [add finish] }
}

released! {
    mod fence_daemon::pipeline { Owner Pipeline Reader Root Watched ending_event }
    type Pipeline { methods [new watch sync relabel set_state finish stop] }
    type Reader { methods [run] }
    type Root { methods [of_supervisor of_attached namespace] }
    type Watched { fields [key session policy root uid is_new] }
}

released! {
    mod fence_daemon::policy { Action Allow Bound BoundRule CommandPattern Compiled Context
        DANGEROUS_SYSCALLS Excuse Facts FileKind HostDecision HostRules Limits Links NoLinks
        PathPattern Peer PeerPattern Policy Program Rule SHIPPED Shipped Source Sources
        check_syscall coverage escape matcher parse_peer quoted resolve shipped suggestion }
    type Action { variants [Kill Block Flag Quiet] methods [ALL as_str] }
    type Allow { fields [read write exec connect listen env] }
    type Bound { fields [workdir home mode private read write exec connect listen unix
        abstract_names any_unix any_abstract connect_self denies fallbacks] methods [exact_hosts
        makes_folder real_in_private host_rules] }
    type BoundRule { fields [id action always reason read write exec connect listen unix
        abstract_names syscalls except_paths except_exec except_peers except_unix except_abstract
        quiet_for] methods [stops has_exec has_network has_hosts names_read names_write ancestors
        names_command names_peer names_listener names_socket excuses names_lookup names_host] }
    type CommandPattern { fields [programs words] methods [matches may_match] }
    type Compiled { methods [new bound cells roots path_ruling unix_ruling connect_ruling
        listen_ruling finding] }
    type Context { fields [workdir home mode git_dirs hidden read_only attached] }
    type Excuse { fields [programs paths] }
    type Facts { methods [is_allowed is_writable is_denied is_write_denied is_rename_denied] }
    type FileKind { variants [Folder Other] }
    type HostDecision { fields [forward ports denied_ports] }
    type HostRules { methods [decide] }
    type Limits { fields [memory pids cpus] }
    type PathPattern { methods [literal prefix rest is_folder is_one_level glob with_prefix stem
        matches ancestors] }
    type Peer { variants [Any Range(address bits) Host Below] }
    type PeerPattern { fields [peer port] methods [is_name has_port matches_address matches_name] }
    type Policy { fields [mode limits hide_accounts allow denies] methods [from_text allow
        passes_env to_toml warnings] }
    type Program { variants [Name Path] methods [matches] }
    type Rule { fields [id reason action always unless_allowed read write exec connect listen
        syscall except quiet_for] }
    type Shipped { fields [name text is_add_on] methods [DEFAULT find summary suggestion] }
    type Source { fields [name text] }
}

released! {
    mod fence_daemon::policy::builtin { DANGEROUS_SYSCALLS DEFAULT_CONNECT DEFAULT_EXEC
        DEFAULT_LISTEN DEFAULT_READ DEFAULT_RULES DEFAULT_WRITE FOREIGN_ABI OPEN_PATHS PROTECTED
        RAW_SOCKETS SOMETIMES_DANGEROUS_SYSCALLS SYSCALLS is_reserved }
}

released! {
    mod fence_daemon::scenario { Failure Report Runner Scenario Status load }
    type Failure { fields [expected happened command event] }
    type Report { fields [name file line status seconds session failures notes] }
    type Runner { methods [new interrupt is_interrupted run] }
    type Scenario { fields [name file line] }
    type Status { variants [Passed Inconclusive Failed Error] }
}

released! {
    mod fence_daemon::secrets { is_secret_name is_secret_variable mask mask_arguments prepare }
}

released! {
    mod fence_daemon::service { Action Caller Refusal Sessions }
    type Action { variants [Freeze Thaw Kill Stop] }
    type Caller { fields [uid gid] methods [ROOT is_root may_see] }
    type Refusal { variants [Invalid Forbidden NotFound Conflict TooMany Unavailable] }
}

released! {
    mod fence_daemon::sessions { Cgroup Registry Site }
    type Cgroup { fields [0] methods [root is_v2 id make children any_process is_frozen set_frozen
        kill empty remove limit] }
    type Registry { methods [take_back remove_strays prepare_rules set_rules attach_matches new
        set_policy_dir idle_for close leave_unstarted is_recording] }
    type Site { fields [state_dir instance socket secret_files config_file policy_dir resolver
        through_systemd] methods [hidden read_only] }
}

released! {
    mod fence_daemon::store { Checkpointer Commit Damaged EXPIRED FILE_NAME Found MAX_PAGE_EVENTS
        Page Query Reader SessionFilter Store UNSTORED gap is_damage is_notable kind_bit weight }
    type Checkpointer { methods [open run] }
    type Commit { fields [sessions events gaps cursor last_seq] }
    type Damaged { fields [0] }
    type Found { methods [push merge into_page] }
    type Reader { methods [open events session missing sessions] }
    type Store { methods [expire_step shrink_step open is_new last_seq cursor commit finish] }
}

released! {
    mod fence_daemon::store::codec { decode encode }
}

released! {
    mod fence_daemon::supervisor { main }
}

released! {
    mod fence_daemon::supervisor::confine { Confinement check_kernel enter }
    type Confinement { methods [restrict_agent watch_fd tend sync_back finish
        abstract_sockets_scoped history_file] }
}

released! {
    mod fence_daemon::supervisor::confine::files { Stamp can_copy copy remove split }
    type Stamp { methods [of changed_after has_same_content is_folder] }
}

released! {
    mod fence_daemon::supervisor::confine::layers { CHANGES Layers MANIFEST Manifest NewLayer
        VERSION make_folder mount_overlay white_out }
    type Layers { methods [create add save] }
    type Manifest { fields [version session account started trees] }
    type NewLayer { fields [upper work] }
}

released! {
    mod fence_daemon::supervisor::confine::mounts { Mount NO_DEVICES NO_EXEC NO_SETUID READ_ONLY
        allow_devices allow_writing attach bytes checked clone_one clone_tree create find from_root
        has_mount_setattr is_mount_root is_read_only kind list open_at read_only_clone restrict_one
        restrict_tree table }
    type Mount { fields [path file_system] }
}

released! {
    mod fence_daemon::supervisor::confine::user { as_user owner with_capability }
}

released! {
    mod fence_daemon::supervisor::control { Control Progress Running Watch recorded_end }
    type Control { methods [connect call watch start_watch end tie hold drain] }
    type Progress { variants [Stopped Exited] }
    type Running { fields [call terminal] methods [progress wait signal] }
    type Watch { methods [wait] }
}

released! {
    mod fence_daemon::supervisor::process { NOBODYS_UID Signals block_only block_signals
        close_all_but exit exit_status has_passed poll_until unblock_signals }
    type Signals { fields [0] methods [new take stop_holding] }
}

released! {
    mod fence_daemon::supervisor::protocol { Call Channel END_NAME Inheritance KILLED
        MAX_DESCRIPTORS NOT_FOUND NOT_RUNNABLE NOT_STARTED Reply Request SOCKET_NAME TIMED_OUT
        Terminal VERSION short_path }
    type Call { fields [argv cwd env terminal timeout tool_call inheritance] }
    type Channel { methods [new] }
    type Inheritance { fields [umask limits ignored_signals niceness] methods [current] }
    type Reply { variants [Started(call) Stopped Exited Ended Done Refused] }
    type Request { variants [Call Signal Watch End Tie Hold Drain] }
    type Terminal { fields [streams rows columns modes special_codes] methods [like] }
}

released! {
    mod fence_daemon::supervisor::spec { Account Ready Spec }
    type Account { fields [name uid gid groups] }
    type Ready { fields [pid resolver_port abstract_sockets_scoped] }
    type Spec { fields [id folder agent_cgroup supervisor_cgroup key owner account bound
        hide_accounts env resolver timeout single_command ephemeral] }
}

released! {
    mod fence_daemon::supervisor::streams { passes }
}

released! {
    mod fence_daemon::viewer { Report ShellStrings Summary routes }
    type Report { methods [add of_session of_file] }
    type ShellStrings { methods [attribute ends] }
    type Summary { methods [add implied_session view] }
}
