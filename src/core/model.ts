/** The numbers that the state machine obeys. Times are in milliseconds; `Infinity` turns one off. */
export interface Limits {
  maxSize: number
  minSize: number
  readonly waitTimeout: number
  readonly connectTimeout: number
  readonly pingTimeout: number
  readonly resetTimeout: number
  /** Which of those two the user has left to the pool, so that they may grow with the distance to the server. */
  readonly stretches: Readonly<Record<Check, boolean>>
  readonly idleTimeout: number
  readonly maxLifetime: number
  readonly maxUses: number
  readonly validateAfter: number
  readonly canPing: boolean
  readonly provesOnDemand?: boolean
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

export type Chore = "connect" | Check

/** Milliseconds, or the pool's `waitTimeout`. A patient caller waits past that while the queue moves, unless it keeps growing. */
export type Timeout = number | "usual" | "patient"

/** What must happen to a returned connection before anyone else may have it. */
export type Disposition = "keep" | "close" | Check

export type Rejection = "timeout" | "shed" | "closed" | "unreachable" | "deadlock"

/** One of the `maxSize` places, from the start of a connect to the end of the close. */
export class Slot<T> {
  phase: "connecting" | "idle" | "lent" | "checking" | "closing" = "connecting"
  loan: T | undefined = undefined
  /** The later request that the loan's owner is waiting on. */
  blockedOn: T | undefined = undefined
  uses = 0
  /** What it is busy with while it connects or is checked, and since when, or since when it closes, less any stall of the process. */
  chore: Chore = "connect"
  choreSince = 0
  /** When its latest loan was granted, after what wait, and whether that has run to its end. */
  lentAt = 0
  waited = 0
  completed = false
  /** How many callers that loan was for. */
  callers = 1
  /** Its quickest answer so far. */
  roundTrip = Infinity
  openedAt = 0
  expiresAt = Infinity
  /** When a borrower last returned it. Pings leave this alone. */
  idleSince = 0
  /** Under a budget: the order of that among all pools, and whether one of them was waiting for a place. */
  idleOrder = 0
  wasWanted = false
  /** When it last proved to be alive. */
  verifiedAt = 0
  /** A sibling died, so this one must pass a ping before it is lent again. */
  suspect = false
  /** Set when it must close as soon as it is free. */
  doom: CloseReason | undefined = undefined

  constructor(readonly startedAt: number) {}
}

/** One borrow, from the request to the release. */
export class Loan {
  /** One that is `riding` has no connection of its own: its read is in a packet, which is another loan. */
  phase: "new" | "waiting" | "granted" | "lent" | "riding" | "over" = "new"
  slot: Slot<this> | undefined = undefined
  /** When the wait began, less any stall of the process. Once it is lent, when the loan did. */
  since = 0

  // Links of the wait queue.
  previous: this | undefined = undefined
  next: this | undefined = undefined
  arrival = 0
  heapIndex = -1

  constructor(
    readonly timeout: Timeout,
    /** Who asked. */
    readonly owner: unknown,
    /** True when nobody but `owner` can end the loan. */
    readonly endsWithOwner: boolean,
    /** The innermost loan, of any pool, that `owner`, or whoever started it, held when it asked. */
    public outer: Loan | undefined
  ) {}
}

/** Work that a transition leaves to its caller, so that no callback runs in the middle of one. */
export type Action<T> =
  | { readonly type: "grant"; readonly loan: T; readonly waited: number }
  | { readonly type: "reject"; readonly loan: T; readonly why: Rejection }
  | { readonly type: "connect"; readonly slot: Slot<T> }
  | { readonly type: "check"; readonly slot: Slot<T>; readonly check: Check }
  | { readonly type: "overdue"; readonly slot: Slot<T>; readonly allowance: number }
  | { readonly type: "close"; readonly slot: Slot<T>; readonly reason: CloseReason | undefined }
