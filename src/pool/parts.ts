import type { AsyncResource } from "node:async_hooks"
import { type Effect, Exit, type Tracer } from "effect"
import type { Fiber } from "#effect"
import { Loan, type Timeout } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import type { Batch, PendingRead } from "../batch/model.js"
import type { Tally } from "../diagnostics/Loops.js"
import type { Monitor } from "../diagnostics/Monitor.js"
import type { Site } from "../diagnostics/site.js"
import type { Settings } from "../options/settings.js"
import type { Background } from "./Background.js"
import type { ConnectionKind } from "./ConnectionKind.js"
import type { ConnectionPoolError } from "./errors.js"
import type { SharedBudget } from "./SharedBudget.js"

export type AnyEffect = Effect.Effect<any, any, any>
export type Borrower = (handle: unknown) => AnyEffect

/** What a borrower holds. */
export interface Lent {
  readonly connection: unknown
  readonly handle: unknown
  readonly span: Tracer.AnySpan | undefined
  /** Set once it has been reported as a leak. */
  leaked?: true
}

/** A loan, with whoever asked for it: a fiber, or Promise code, which has none. */
export class CallerLoan extends Loan {
  declare readonly owner: Fiber | undefined
  /** The caller's async context, if it has had to wait. */
  context: AsyncResource | undefined = undefined
  /** Set while the caller waits. */
  resume: ((next: AnyEffect) => void) | undefined = undefined
  /** With `maxWait`: it counts against that. */
  hasPermit = false
  /** Counts the borrows of its request, while the pool is full. */
  tally: Tally | undefined = undefined
  refusal: ConnectionPoolError | undefined = undefined
  /** Set while the borrower has it, even if the connection has died. */
  lent: Lent | undefined = undefined
  /** Set if the loan is made only to run one read, which may then be batched. */
  pendingRead: PendingRead | undefined = undefined
  /** Set if the loan holds its connection for a batch of other loans' reads. */
  batch: Batch<this> | undefined = undefined
  /** Set if it differs from the pool's. */
  declare leakTimeout?: number
  /** Set if a test has taken the borrow from the pool. It has the connection once that is ready. */
  declare diverted?: { connection?: unknown }

  constructor(
    readonly site: Site | undefined,
    readonly borrower: Borrower,
    readonly interruptible: boolean,
    timeout: Timeout,
    owner: Fiber | undefined,
    endsWithOwner: boolean,
    outer: Loan | undefined,
    laneName: string
  ) {
    super(timeout, owner, endsWithOwner, outer, laneName)
  }

  /** For Promise code and for a batch, which use their connection with no Effect to run. */
  static withoutBorrower(site: Site | undefined, timeout: Timeout, laneName: string, owner?: Fiber): CallerLoan {
    return new CallerLoan(site, Exit.succeed, false, timeout, owner, false, undefined, laneName)
  }
}

/** What the files of this folder have in common. Other folders may not import it: they get a `RunningPool`. */
export interface Parts {
  readonly settings: Settings
  readonly kind: ConnectionKind
  readonly background: Background
  readonly budget: SharedBudget | undefined
  readonly monitor: Monitor
  /** To be read freely, and changed only by the `Lender` or in a `transition`. */
  readonly state: PoolState<CallerLoan>
  /** Changes the state, and does what that calls for. */
  readonly transition: (change: (now: number) => void) => void
}
