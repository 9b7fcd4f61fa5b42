/** Why callers are, or are not, being kept waiting. */
export type Verdict =
  /** Nobody is kept waiting. */
  | "healthy"
  /** Connections are held far longer than their queries take. */
  | "held-idle"
  /** The time goes to the database. */
  | "slow-queries"
  /** Connections are held for long, on purpose or in a generic pool, which cannot see what they are doing. */
  | "held-long"
  /** Loans have done nothing for their `leakTimeout`. */
  | "leak"
  /** Holders, or their child fibers, are waiting for a second connection. */
  | "nested-acquire"
  /** Connects are failing, or the server does not answer. */
  | "unreachable"
  /** The pool could open more connections, but its budget has run out. */
  | "budget-spent"
  /** Loans are short and busy, and there are too many. */
  | "undersized"
  /** Callers wait behind loans that have only just begun, so the cause does not show yet. */
  | "full"
  /** Somebody ran `pool.suspend`. */
  | "suspended"
  /** Its scope has closed. */
  | "closed"

/** One borrowed connection. What a generic pool cannot see is `undefined`. */
export interface LoanReport {
  /** Absent for work that was put in no lane. */
  readonly lane?: string
  /** The name of the span in which it was borrowed. */
  readonly span: string | undefined
  /** The line that called the function which borrowed, for when that is a helper. */
  readonly caller: string | undefined
  /** The HTTP route that its spans name. */
  readonly route: string | undefined
  readonly heldMillis: number
  /** The part of `heldMillis` spent in queries. */
  readonly queryMillis: number | undefined
  readonly inTransaction: boolean | undefined
  /** The statement that is running now, with its literals removed. */
  readonly statement: string | undefined
  /** The holder, or a fiber that it started, is waiting for another connection. */
  readonly waitsForAnother: boolean
  /** The line at which it does so. */
  readonly waitsAt: string | undefined
  /** For a read in a batch: how many callers are using this one connection. */
  readonly sharedBy?: number
}

/** The loans that one lane has made at one line. The inherited fields describe the oldest of them. */
export interface Holder extends LoanReport {
  /** `file:line:column` */
  readonly site: string
  readonly count: number
  /** Oldest first. */
  readonly loans: ReadonlyArray<LoanReport>
}

/** How many connections the load of the last five to ten seconds calls for. */
export interface Sizing {
  readonly arrivalsPerSecond: number
  readonly meanHoldMillis: number
  /** Little's law: arrival rate times hold time. */
  readonly needed: number
  /** The same, if connections were held only while their queries run. */
  readonly neededForQueries: number | undefined
  /** `databaseCores` x 2 + `databaseDisks`, when they are given. */
  readonly ceiling: number | undefined
  readonly advice: string
}

/** One pool's part of a budget. */
export interface Spender {
  readonly pool: string
  readonly connections: number
  /** Those of them that have yet to open. */
  readonly connecting: number
  readonly holders: ReadonlyArray<Holder>
}

/** One lane's part of a pool. */
export interface LaneReport {
  /** `undefined` for the work that was put in no lane. */
  readonly lane: string | undefined
  /** Its connections, with those that are being reset after its loans, and its callers that wait. */
  readonly held: number
  readonly pending: number
  /** Its limits. With no `max` of its own, that is the pool's `maxSize`. */
  readonly reserve: number
  readonly max: number
}

export interface Diagnosis {
  readonly verdict: Verdict
  /** What is wrong, at which line, and what to change. */
  readonly message: string
  /** The line most to blame comes first. */
  readonly holders: ReadonlyArray<Holder>
  readonly sizing: Sizing
  /** While named lanes are in use: those that hold a connection, have a reserve or have waited longest. The largest comes first. */
  readonly lanes?: ReadonlyArray<LaneReport>
  /** With `budget-spent`: the pools that hold the budget, those with most first. */
  readonly spenders?: ReadonlyArray<Spender>
}
