// Generated from analyzers/views/src/data. Do not edit: run
// UPDATE_EXPECT=1 cargo test -p marey-views typescript

export type Band = { kind: string, label: TextIndex, module?: TextIndex,
/**
 * The band's length in the median row. That is zero for a pause that most rows lack.
 */
usual: number,
/**
 * If the band may merge with the one before it, the widest gap between them.
 */
gap?: number,
/**
 * The band's place in the execution flow.
 */
leaf?: LeafIndex, bytes?: number, };

/**
 * One of a step's `bands`.
 */
export type BandIndex = number;

/**
 * In a row of several ranks, the times are medians.
 */
export type Cell = { band: BandIndex, name: TextIndex, start: number, length: number,
/**
 * How much of a matched collective was waiting.
 */
wait?: number,
/**
 * The rank that came last to a matched collective.
 */
last?: number, envelope?: Envelope, outlier: boolean, };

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
 * The node's time without waiting.
 */
time: number,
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
calls: number, children: Array<FlowNode>, };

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
 * The waiting that began with a rank, over the number of other ranks, so that it compares with a step.
 */
blame: Array<Array<HeatCell | null>>, waiting: Array<Array<HeatCell | null>>, compute: Array<Array<HeatCell | null>>, };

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
 * What the host of a device did for a while.
 */
export type HostBar = { kind: string, name: TextIndex, start: number, length: number, };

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
 * For each finding, the step that shows it best.
 */
finding_steps: Array<number | null>,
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
time_by_kind: Array<Array<RankTimeByKind>>, strategies: Array<Strategy>, tables: Array<Table>,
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
ranks: Array<[number, number]>, };

/**
 * A rank, and the nanoseconds of each kind in its mean step.
 */
export type RankTimeByKind = [number, Record<string, number>];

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
host_bars: Array<HostBar>, memory: Array<MemoryLevel>, flops: Array<FlopRate>, };

/**
 * One of a step's `rows`.
 */
export type RowIndex = number;

/**
 * Times are in ticks since the step began, unless their name ends in `_ns`.
 */
export type Step = { step: number, steady: boolean, has_operators: boolean, tick_ns: number,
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
ghosts: Array<Ghost>, flow: Array<Lane>, };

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

/**
 * A title, and one of the units that the page can write: `text`, `count`, `time`, `share`, `bytes` or `rate`.
 */
export type TableColumn = [string, string];

/**
 * One of a step's `texts`.
 */
export type TextIndex = number;
