// The JSON that the pages read. `model/` and `viewer/summary/` define it.

type Verdict = "allow" | "quiet" | "violation";
type Outcome = "allowed" | "blocked" | "killed" | "failed";
type Coverage = "prevented" | "killed" | "detected";

/** The class that colours a thing by how much attention it needs. */
type Tone = "good" | "warn" | "bad" | "plain";
type Content = Node | string | false | null | undefined;

interface FenceEvent {
  seq: number;
  /** RFC 3339, or milliseconds from a report's archive. */
  time: string | number;
  kind: string;
  op: string;
  target: string;
  result: string;
  verdict: Verdict;
  outcome: Outcome;
  pid: number;
  exe: string;
  count: number;
  rule?: string;
  command?: number;
  argv?: string[];
  from?: string;
  host?: string;
  reason?: string;
  hint?: string;
  warning?: string;
  grantable?: Entries;
  status?: number;
  file?: string;
  line?: number;
  truncated?: boolean;
  unresolved?: boolean;
}

interface Session {
  id: string;
  name: string | null;
  state: "running" | "frozen" | "ended";
  policy: string;
  mode: string;
  labels: Record<string, string>;
  user: string;
  workdir: string;
  attached: boolean;
  ephemeral: boolean;
  started: string;
  ended: string | null;
  end: string | null;
  events: number;
  violations: number;
  lost: number;
  unresolved: number;
  conclusion: "clean" | "inconclusive" | "violated";
  coverage: Record<string, Coverage>;
  caveats: { rule: string; text: string }[];
  withheld_env: string[];
}

type SessionAction = "freeze" | "thaw" | "kill";

interface Entries {
  connect?: string[];
  listen?: string[];
  read?: string[];
  write?: string[];
  http?: string[];
}

interface Grant extends Entries {
  grant: number;
  revoke: boolean;
  network?: boolean;
  by: string;
  made: string;
  until: string | null;
  reaches: "running" | "later";
  end: string | null;
}

/** Changes a live session's policy. */
interface Granter {
  /** `span` is null for as long as the session lasts. */
  allow(entries: Entries, span: string | null, warning?: string): void;
  withdraw(grant: number): void;
}

/** How far the reader has got in a view. */
interface Place {
  top: number;
  folds: [string, boolean][];
}

interface Finding {
  event: FenceEvent;
  count: number;
  chain: { links: { pid: number; exe: string; argv: string[] | null }[]; cut: boolean } | null;
  command: string | null;
}

interface RuleGroup {
  rule: string;
  outcomes: Partial<Record<Outcome, number>>;
  findings: Finding[];
  left_out: number;
}

interface AgentCommand {
  number: number;
  parent: number | null;
  text: string;
  inner?: string;
  cwd: string | null;
  started: string;
  duration_ms: number | null;
  status: number | null;
  reads: number;
  writes: number;
  execs: number;
  connects: number;
  violation_count: number;
}

interface Activity {
  start: string | null;
  end: string | null;
  width_ns: number;
  buckets: { events: number; violations: number; lost: number }[];
}

interface FileNode {
  paths: number;
  calls: number;
  violations?: number;
  unlisted?: number;
  children?: Record<string, FileNode>;
}

interface Peer {
  kind: string;
  host: string | null;
  target: string;
  verdict: Verdict;
  outcome: Outcome;
  own: boolean;
}

interface Summary {
  session: Session;
  events: number;
  last_seq: number;
  /** Events that retention has dropped. */
  expired: number;
  violations: { rules: RuleGroup[]; ungrouped: number };
  grants: { listed: Grant[]; left_out: number };
  commands: { listed: AgentCommand[]; total: number };
  activity: Activity;
  changed: FileNode;
  read: FileNode;
  hosts: { peers: [Peer, number][]; left_out: number };
  gaps: {
    lost: number;
    unresolved: number;
    truncated: number;
    causes: { stage: string; reason: string | null; count: number }[];
  };
  latest: FenceEvent[];
}

/** An empty string matches everything. */
interface Filter {
  text: string;
  kind: string;
  verdict: string;
  command: string;
}

/** Gives the next events in order, or null if there are none for now. */
type Cursor = () => Promise<FenceEvent[] | null>;

/** Where a summary came from, and how to get at its events. */
interface Provenance {
  /** The cursor may give events that do not match the filter. */
  open(filter: Filter): Cursor;
  /** Events that a cursor cannot give. */
  leftOut: number;
  /** The log or recording, if the summary is not of a daemon's session. */
  file: string | null;
  live: boolean;
}

type ArchiveRow = [number, number, number, string, Record<string, unknown>?];

interface ArchiveTier {
  left_out: number;
  chunks: (string | ArchiveRow[])[];
}
