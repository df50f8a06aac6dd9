// Generated from analyzers/views/src/data. Do not edit: run
// UPDATE_EXPECT=1 cargo test -p marey-views typescript

/**
 * One rank's average step.
 */
export type AverageStep = { rank: number,
/**
 * In nanoseconds. They add up to the step.
 */
kinds: Record<string, number>,
/**
 * The part of its waiting in which its GPU computed or copied on another stream.
 */
work_while_waiting_ns: number, };

export type Band = { kind: string, label: TextIndex, module?: TextIndex,
/**
 * The band's length in the median row. That is zero for a pause that most rows lack.
 */
usual: number,
/**
 * If the band may merge with the one before it, the widest gap between them.
 */
gap?: number, bytes?: number, };

/**
 * One of a step's `bands`.
 */
export type BandIndex = number;

/**
 * In a row of several ranks, the times are medians.
 */
export type Cell = { band: BandIndex, name: TextIndex, start: number, length: number,
/**
 * For how long a matched collective was pending: from its start until its last member arrived.
 */
pending?: number,
/**
 * For how long it held the rank up meanwhile. A row's waits add up to its `wait_ns`.
 */
wait?: number,
/**
 * How long after the cell's start that wait began, unless it began at once.
 */
wait_offset?: number,
/**
 * The rank that came last to a matched collective.
 */
last?: number,
/**
 * Set if that rank was late mostly for having waited itself, to the rank with which that began.
 */
origin?: number,
/**
 * The ranks of a folded row waited for different ranks, and those two are of the longest wait.
 */
has_other_origins: boolean, envelope?: Envelope, outlier: boolean, };

/**
 * One of a row's `cells`.
 */
export type CellIndex = number;

export type CellPlace = [RowIndex, CellIndex];

/**
 * How the ranks of a folded row spread around its cell.
 */
export type Envelope = {
/**
 * How far the earliest start lies before the cell.
 */
before: number,
/**
 * How far the latest end lies after the cell.
 */
after: number, longest: number, longest_rank: number, };

/**
 * The stacks of one rank's host, in the average of some steady steps.
 */
export type Flame = { rank: number, source: StackSource, step_count: number,
/**
 * From one of the rank's own marks to the next.
 */
step_ns: number, nodes: Array<FlameNode>, };

export type FlameNode = { name: string, time_ns: number,
/**
 * The longest first.
 */
children: Array<FlameNode>, };

/**
 * An operator's start, its end and its FLOP/s.
 */
export type FlopRate = [number, number, number];

export type FlowNode = { label: string,
/**
 * Set if the node has no children.
 */
kind?: string,
/**
 * Set if the node's children are so many rounds of one block.
 */
repeats?: number, leaves: Leaves,
/**
 * The time of the node's work and transfers, without waiting.
 */
time: number,
/**
 * In a job on GPUs, the host's time until the node's last launch, from the launch before its first.
 */
host: number,
/**
 * The time of its work beyond that in the median row, which may be negative.
 */
excess: number,
/**
 * How long the other ranks waited for this one in the node's collectives, on average.
 */
kept: number,
/**
 * How many collectives the node holds.
 */
calls: number, children: Array<FlowNode>,
/**
 * The node is neighbours put together, and no part of the program.
 */
is_group: boolean, };

/**
 * The start and the length of a time in which a GPU runs nothing of this step, and the reason.
 */
export type Gap = [number, number, GapCause];

export type GapCause = "host" | "queued" | "other_step" | "unknown";

/**
 * The step as it would be without one finding, moved so that it starts where the recorded step does.
 */
export type Ghost = { end: number,
/**
 * By row, the start and the end of each collective of its first rank.
 */
calls: Array<Array<[number, number]>>, };

/**
 * A heat map of ranks by steps. A cell that stands for several keeps the largest, so that no outlier is averaged away.
 */
export type Heat = {
/**
 * What the rows are ordered by: `host` or `stage`.
 */
grouping: string, rows: Array<HeatRow>,
/**
 * The first and the last step of each column.
 */
columns: Array<[number, number]>,
/**
 * The waiting that began with a rank, summed over the other ranks.
 */
blame: Array<Array<HeatCell | null>>, waiting: Array<Array<HeatCell | null>>,
/**
 * The time of a rank's kernels and copies or, with no GPU, of its CPU.
 */
work: Array<Array<HeatCell | null>>, };

/**
 * The largest value in nanoseconds, then the rank and the step that have it.
 */
export type HeatCell = [number, number, number];

export type HeatRow = { label: string,
/**
 * The host or the stage, if the ranks share one.
 */
group: string | null, ranks: Array<number>, };

/**
 * Parts of a step that are picked out together.
 */
export type Highlight = {
/**
 * What they are, such as `data loading`.
 */
words: string,
/**
 * The rest holds only in these rows.
 */
rows: Array<RowIndex>, bands: Array<BandIndex>, host_kinds: Array<string>,
/**
 * The names of calls of the host's.
 */
frames: Array<TextIndex>,
/**
 * The gaps in which a GPU waits for its host.
 */
has_idle_gaps: boolean, };

/**
 * What the host of a device did for a while.
 */
export type HostBar = { kind: string, start: number, length: number, };

/**
 * An operator that another calls.
 */
export type InnerOperator = { inner: string, outer: string,
/**
 * The kernel that it launches there or, in a job with no GPU, the outer operator again.
 */
work: string, };

export type Lane = { stage: number | null,
/**
 * The stage's most blamed rank in this step, whose order and times these are.
 */
rank: number, nodes: Array<FlowNode>, };

/**
 * The lanes within a row.
 */
export type LaneName = "host" | "work" | "calls";

/**
 * What an operation of the flow is in the Marey graph.
 */
export type Leaf = BandIndex | { rank: number, name: TextIndex, start: number, length: number, };

/**
 * One of the operations in a step's flow, counted through all of its lanes.
 */
export type LeafIndex = number;

/**
 * The operations in a node, without `end`.
 */
export type Leaves = { start: LeafIndex, end: LeafIndex, };

/**
 * A piece of the path, which starts where the one before ends.
 */
export type Leg = { row: RowIndex, lane: LaneName, end: number, };

/**
 * A time, and the most bytes in tensors from then until the next level.
 */
export type MemoryLevel = [number, number];

/**
 * A send, and then its receive.
 */
export type Message = [CellPlace, CellPlace];

export type Overview = {
/**
 * The JSON of `marey analyze`.
 */
analysis: import("marey/analysis.js").Analysis,
/**
 * The words at the top of the page.
 */
cards: import("marey/analysis.js").Card[],
/**
 * Such as `8 ranks on 2 hosts, 30 steps`.
 */
size: string,
/**
 * For each card, the step that shows it best.
 */
card_steps: Array<number | null>,
/**
 * The first steps of the lasting changes that lie in this attempt.
 */
change_steps: Array<number>,
/**
 * The step on which the page opens.
 */
first_step: number,
/**
 * The steps that can be opened, in order.
 */
drawn_steps: Array<number>, steps: Array<StepPoint>,
/**
 * The page opens on the first.
 */
heat_maps: Array<Heat>,
/**
 * For each heat map and each of its rows, the row's most blamed rank.
 */
average_steps: Array<Array<AverageStep>>, flames: Array<Flame>,
/**
 * The JSON of `marey memory`, if the trace has any.
 */
memory: import("marey/analysis.js").Memory | null, strategies: Array<Strategy>, tables: Array<Table>, inner_operators: Array<InnerOperator>,
/**
 * Sentences on what the report had no room for.
 */
left_out: Array<string>, };

/**
 * The critical path.
 */
export type Path = { legs: Array<Leg>,
/**
 * The path's nanoseconds of each kind, largest first.
 */
kinds: Array<[string, number]>,
/**
 * The path's nanoseconds on each rank, largest first.
 */
ranks: Array<[number, number]>,
/**
 * The part of its `host` time in which the host was asleep.
 */
asleep_ns: number, };

export type Row = { label: string, ranks: Array<number>, stage: number | null, host: string | null,
/**
 * Most of the ranks are in a finding or, where there is none, began much of this step's waiting.
 */
late: boolean,
/**
 * The longest wait among the ranks.
 */
wait_ns: number,
/**
 * The row's work and then its collectives, each in the order of their starts.
 */
cells: Array<Cell>,
/**
 * This and the rest are empty in a row of several ranks.
 */
host_bars: Array<HostBar>, gaps: Array<Gap>,
/**
 * These two are the longest of the host's calls, each after its caller.
 */
python: Array<StackBar>, spans: Array<StackBar>,
/**
 * Some calls were too short for those.
 */
lacks_calls: boolean, memory: Array<MemoryLevel>, flops: Array<FlopRate>, };

/**
 * One of a step's `rows`.
 */
export type RowIndex = number;

/**
 * A call of the host's: its depth, its name, its start and its length.
 */
export type StackBar = [number, TextIndex, number, number];

export type StackSource = "python" | "samples" | "spans";

/**
 * Times are in ticks since the step began, unless their name ends in `_ns`.
 */
export type Step = { step: number, steady: boolean, has_operators: boolean, duration_ns: number, tick_ns: number,
/**
 * A rank that is ahead begins before the step does, so this may be negative.
 */
start: number, end: number,
/**
 * Each name once.
 */
texts: Array<string>, bands: Array<Band>,
/**
 * From the top.
 */
rows: Array<Row>, messages: Array<Message>, path: Path,
/**
 * One for each of the first findings.
 */
ghosts: Array<Ghost>, flow: Array<Lane>,
/**
 * The operations of the flow.
 */
leaves: Array<Leaf>,
/**
 * For each card of the overview, what the step has of its subject.
 */
evidence: Array<Highlight | null>, };

/**
 * A point on the line of step times.
 */
export type StepPoint = { step: number, duration_ns: number, steady: boolean, };

/**
 * One way in which the job is split over its ranks.
 */
export type Strategy = { name: string, reason: string, group_count: number,
/**
 * The first few groups, in words.
 */
groups: Array<string>, };

export type Table = { name: string, note: string, columns: Array<TableColumn>, rows: Array<Array<string | number | null>>, };

export type TableColumn = {
/**
 * As in the JSON of `marey summary`.
 */
key: string, title: string,
/**
 * One that the page can write: `text`, `count`, `time`, `share`, `bytes`, `rate` or `flop_rate`.
 */
unit: string,
/**
 * Its rows add up to a total.
 */
is_summed: boolean, };

/**
 * One of a step's `texts`.
 */
export type TextIndex = number;
