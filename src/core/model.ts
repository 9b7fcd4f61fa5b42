import { type Lane, type LaneLimits, type Position, UNNAMED } from "./Lane.js"

/** The numbers that the state machine obeys. Times are in milliseconds; `Infinity` turns one off. */
export interface Limits {
  maxSize: number
  minSize: number
  readonly maxWait?: number
  readonly lanes?: ReadonlyMap<string, LaneLimits> | undefined
  readonly waitTimeout: number
  readonly connectTimeout: number
  readonly pingTimeout: number
  readonly resetTimeout: number
  /** True for a ping or reset timeout that the user has not set, which then grows with the round trip to the server. */
  readonly growsWithLatency: Readonly<Record<Check, boolean>>
  readonly idleTimeout: number
  readonly maxLifetime: number
  readonly maxUses: number
  readonly validateAfter: number
  readonly canPing: boolean
  /** Until the first connect succeeds, a failed connect fails all waiters at once. */
  readonly provesOnDemand?: boolean
  /** The `minSize` that it will have once it has connected. A budget keeps that many permits for it from the start. */
  readonly laterMinSize?: number | undefined
  /** Idle connections beyond this many close within a second. */
  readonly maxIdle?: number | undefined
}

export const closeReasons = [
  "idle",
  "lifetime",
  "uses",
  "invalidated",
  "surplus",
  "budget",
  "died",
  "failed-check",
  "unclean",
  "shutdown"
] as const
export type CloseReason = (typeof closeReasons)[number]

export type Check = "ping" | "reset"

/** Background work on one connection. */
export type Task = "connect" | Check

/**
 * How long a caller waits: milliseconds, or "usual" for the pool's `waitTimeout`. A "patient" caller waits past that
 * for as long as the queue moves and does not keep growing. The drop-in pools use it, since pg and mysql2 wait for
 * ever.
 */
export type Timeout = number | "usual" | "patient"

/** What must happen to a returned connection before anyone else may have it. */
export type Disposition = "keep" | "close" | Check

export type Rejection = "timeout" | "full" | "shed" | "closed" | "unreachable" | "deadlock"

/** The state of one of the `maxSize` connections, from the start of its connect to the end of its close. */
export class Slot<T extends Loan = Loan> {
  phase: "connecting" | "idle" | "lent" | "checking" | "closing" = "connecting"
  loan: T | undefined = undefined
  /** The lane of its loan, for as long as it is lent, or is being reset or closed afterwards. */
  lane: Lane<T> | undefined = undefined
  /** Set when the borrower is itself waiting for a second connection, of any pool: that request. */
  blockedOn: Loan | undefined = undefined
  uses = 0
  /** The task that runs while it is connecting or checking. */
  task: Task = "connect"
  /** When that task, or a close for the budget, began. A stall of the process moves it forward. */
  taskSince = 0
  /** When its latest loan was granted, and how long that caller had waited. */
  lentAt = 0
  waited = 0
  /** That loan ran to its end, and has yet to be reported to `Shedding`. */
  completed = false
  /** How many callers that loan served: more than one for a batch. */
  callers = 1
  openedAt = 0
  expiresAt = Infinity
  /** When a borrower last returned it. Pings leave this alone. */
  idleSince = 0
  /** Under a budget: the order of that return among all pools, and whether any pool was waiting for a permit then. */
  idleOrder = 0
  wasWanted = false
  /** When it last proved to be alive. */
  verifiedAt = 0
  /** Another connection has died, so this one must pass a ping before it is lent again. */
  suspect = false
  /** Set when it must close as soon as it is free. */
  closeReason: CloseReason | undefined = undefined

  constructor(readonly startedAt: number) {}
}

/** A pool, as the search for a deadlock sees it. */
export interface Awaited {
  /** The slots whose release could serve this waiter. None if it can be served without any. */
  slotsAwaitedBy(waiter: Loan): Iterable<Slot<any>>
}

/** One borrow, from the request to the release. */
export class Loan {
  /**
   * A `granted` loan has a connection, but its caller has yet to wake. A `batched` loan has none: its read runs in a
   * batch, which is a loan of its own.
   */
  phase: "new" | "waiting" | "granted" | "lent" | "batched" | "over" = "new"
  slot: Slot<this> | undefined = undefined
  /** When the wait began, moved forward by any stall of the process. Once it is lent, when the loan began. */
  since = 0

  /** These two are set by the request. */
  pool: Awaited | undefined = undefined
  lane!: Lane<any>

  // Links of the wait queue.
  previous: this | undefined = undefined
  next: this | undefined = undefined
  arrival = 0
  heapIndex = -1
  position: Position<any> | undefined = undefined

  constructor(
    readonly timeout: Timeout,
    /** The fiber that asked, if there is one. */
    readonly owner: unknown,
    /** True when nobody but `owner` can end the loan. */
    readonly endsWithOwner: boolean,
    /** The innermost loan, of any pool, that `owner`, or whoever started it, held when it asked. */
    public outer: Loan | undefined,
    readonly laneName: string = UNNAMED
  ) {}
}

/** Work that a transition leaves to its caller, so that no callback runs in the middle of one. */
export type Action<T extends Loan> =
  | { readonly type: "grant"; readonly loan: T; readonly waited: number }
  | { readonly type: "reject"; readonly loan: T; readonly why: Rejection }
  | { readonly type: "connect"; readonly slot: Slot<T> }
  | { readonly type: "check"; readonly slot: Slot<T>; readonly check: Check }
  | { readonly type: "overdue"; readonly slot: Slot<T>; readonly timeLimit: number }
  | { readonly type: "close"; readonly slot: Slot<T>; readonly reason: CloseReason | undefined }
