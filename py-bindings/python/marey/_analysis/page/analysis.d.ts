// What the page reads of the crate marey-diagnose's JSON, and the types that only the page has.
// The rest is in types.d.ts, which is generated.

export type Analysis = {
  measured_step_ns: number;
  wall_time: WallTime | null;
  findings: Finding[];
  ranks: { clock_error_ns: number | null }[];
  warnings: string[];
};

export type Card = {
  topic: "memory" | "change" | "verdict" | "straggler" | "possible_straggler" | "bottleneck" | "outlook";
  lead: string;
  text: string;
  places: string[];
  evidence: string[];
  advice: string | null;
  example: string;
  finding: number | null;
};

export type Finding = { ranks: number[]; cause: string; text: string };
export type Loss = { kind: string; duration_ns: number; share: number };
export type WallTime = {
  total_ns: number;
  start_up_ns: number;
  mean_step_ns: number;
  compilation_ns: number | null;
  losses: Loss[];
};

export type Memory = {
  shown_rank: number;
  ranks: { rank: number; peak_bytes: number | null; peak_at: { step: number | null } | null }[];
  over_step: { times_ns: number[]; bytes: Record<string, number[]> } | null;
  over_run: { bytes: Record<string, [step: number, bytes: number][]> } | null;
};

export type Measure = "blame" | "waiting" | "work";
export type Span = { start: number; end: number };
export type Value = string | number | null;
