// The JSON that the crate marey-views writes. In a step, times are ticks since it began, and names index its `texts`.

/**
 * @typedef {object} Overview
 * @property {Analysis} analysis
 * @property {string} size
 * @property {string[]} lateness
 * @property {(number | null)[]} finding_steps
 * @property {number[]} change_steps
 * @property {number} first_step
 * @property {number[]} drawn_steps
 * @property {{step: number, duration_ns: number, steady: boolean}[]} steps
 * @property {Heat[]} heat_maps
 * @property {[rank: number, split: Record<string, number>][][]} time_by_kind
 * @property {{name: string, reason: string, group_count: number, groups: string[]}[]} strategies
 * @property {Table[]} tables
 * @property {string[]} left_out
 *
 * @typedef {object} Analysis
 * @property {"stragglers" | "healthy" | "inconclusive"} verdict
 * @property {string} reason
 * @property {number} measured_step_ns
 * @property {{text: string}[]} changes
 * @property {WallTime | null} wall_time
 * @property {Finding[]} findings
 * @property {{text: string, advice: string}[]} bottlenecks
 * @property {{clock_error_ns: number | null}[]} ranks
 * @property {string[]} warnings
 *
 * @typedef {{kind: string, duration_ns: number, share: number}} Loss
 * @typedef {{total_ns: number, start_up_ns: number, compilation_ns: number | null, losses: Loss[]}} WallTime
 * @typedef {{ranks: number[], cause: string, text: string, evidence: {text: string}[], advice: string}} Finding
 * @typedef {"blame" | "waiting" | "compute"} Measure
 * @typedef {([ns: number, rank: number, step: number] | null)[][]} Grid
 * @typedef {{label: string, group: string | null, ranks: number[]}} HeatRow
 * @typedef {{grouping: string, rows: HeatRow[], columns: [number, number][]} & Record<Measure, Grid>} Heat
 * @typedef {{name: string, note: string, columns: [title: string, unit: string][], rows: Value[][]}} Table
 * @typedef {string | number | null} Value
 */

/**
 * @typedef {object} Step
 * @property {number} step
 * @property {boolean} steady
 * @property {boolean} has_operators
 * @property {number} tick_ns
 * @property {number} start
 * @property {number} end
 * @property {string[]} texts
 * @property {Band[]} bands
 * @property {Row[]} rows
 * @property {[from: [row: number, cell: number], to: [row: number, cell: number]][]} messages
 * @property {{legs: Leg[], kinds: [string, number][], ranks: [number, number][]}} path
 * @property {{end: number, calls: [number, number][][]}[]} ghosts
 * @property {Lane[]} flow
 *
 * @typedef {object} Band
 * @property {string} kind
 * @property {number} label
 * @property {number} [module]
 * @property {number} usual
 * @property {number} [gap]
 * @property {number} [leaf]
 * @property {number} [bytes]
 *
 * @typedef {object} Row
 * @property {string} label
 * @property {number[]} ranks
 * @property {number | null} stage
 * @property {string | null} host
 * @property {boolean} late
 * @property {number} wait_ns
 * @property {Cell[]} cells
 * @property {HostBar[]} host_bars
 * @property {[time: number, bytes: number][]} memory
 * @property {[start: number, end: number, rate: number][]} flops
 *
 * @typedef {object} Cell
 * @property {number} band
 * @property {number} name
 * @property {number} start
 * @property {number} length
 * @property {number} [wait]
 * @property {number} [last]
 * @property {{before: number, after: number, longest: number, longest_rank: number}} [envelope]
 * @property {boolean} [outlier]
 *
 * @typedef {{kind: string, name: number, start: number, length: number}} HostBar
 * @typedef {"host" | "work" | "calls"} LaneName
 * @typedef {{row: number, lane: LaneName, end: number}} Leg
 * @typedef {{stage: number | null, rank: number, nodes: FlowNode[]}} Lane
 * @typedef {{start: number, end: number}} Span
 *
 * @typedef {object} FlowNode
 * @property {string} label
 * @property {string} [kind]
 * @property {number} [repeats]
 * @property {Span} leaves
 * @property {number} time
 * @property {number} excess
 * @property {number} kept
 * @property {number} calls
 * @property {FlowNode[]} [children]
 */

export {};
