/** Why callers are, or are not, being kept waiting. */
export type Verdict =
  /** Nobody is kept waiting. */
  | "healthy"
  /** Connections are held far longer than their queries take. */
  | "held-idle"
  /** The time goes to the database. */
  | "slow-queries"
  /** Statements wait for a lock that another session holds. */
  | "lock-wait"
  /** One loan, or one request, sends a great many quick statements. */
  | "many-statements"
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
  /** How many statements it has begun. For one of the many short loans of a request's loop, how many that request has. */
  readonly statements: number | undefined
  /** Where those are many: the one that it repeats most, with its literals removed. */
  readonly repeatedStatement?: string
  /** Set if the server has said that its statement waits for a lock. */
  readonly waitsForLock?: true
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

/** A session on the server that holds a lock, or waits for one. What the server does not show is `undefined`. */
export interface LockHolder {
  /** PostgreSQL's process id, or MySQL's connection id. */
  readonly pid: number
  /** The line that borrowed it, if it is one of this process's connections. */
  readonly site: string | undefined
  /** Unless its user has set another, this library's names say which pool of which instance it is. */
  readonly applicationName: string | undefined
  /** The address that it has connected from. */
  readonly client: string | undefined
  /** The statement that it runs, or else ran last, with its literals removed. */
  readonly statement: string | undefined
  /** Set while it runs no statement: for how long. */
  readonly idleMillis: number | undefined
}

export interface LockChainLink extends LockHolder {
  /** The `pid` of the earlier link that it waits for. Only the root has none. */
  readonly waitsFor: number | undefined
  /** How many sessions this link stands for: those of one application that wait with the same statement are merged. */
  readonly count: number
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
  /** With `lock-wait`: the session at the root of the lock chain, unless the server hides it. */
  readonly blocker?: LockHolder
  /** That root, and the sessions that wait behind it. Each comes after the one that it waits for. */
  readonly lockChain?: ReadonlyArray<LockChainLink>
  /** An incident is still open, but nobody is kept waiting now. */
  readonly recovering?: true
  /** Set when the pool has room now, and this is how it was when it last turned a caller away: that long ago. */
  readonly ageMillis?: number
  /** With `budget-spent`: the pools that hold the budget, those with most first. */
  readonly spenders?: ReadonlyArray<Spender>
}
