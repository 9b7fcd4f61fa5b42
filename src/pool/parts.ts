import { AsyncResource } from "node:async_hooks"
import type { Effect, Exit, Tracer } from "effect"
import type { Fiber } from "#effect"
import { Loan, type Timeout } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import type { Read, Seat } from "../core/Seat.js"
import type { Monitor } from "../diagnostics/Monitor.js"
import type { Site } from "../diagnostics/site.js"
import type { Settings } from "../options/settings.js"
import type { Background } from "./Background.js"
import type { ConnectionKind } from "./ConnectionKind.js"
import type { ConnectionPoolError } from "./errors.js"

export type AnyEffect = Effect.Effect<any, any, any>
export type Borrower = (handle: unknown) => AnyEffect

/** How one read is getting on. */
export class Ride {
  readonly context = new AsyncResource("effect-connection-pool")
  /** Each packet that it has come back from without rows counts at least one. */
  setbacks = 0
  served: Exit.Exit<unknown> | undefined = undefined

  constructor(readonly read: Read) {}
}

export interface Lent {
  readonly connection: unknown
  readonly handle: unknown
  readonly span: Tracer.AnySpan | undefined
  /** Those for whom a packet holds the connection. */
  readonly aboard?: { readonly riders: ReadonlyArray<FiberLoan>; readonly seats: ReadonlyArray<Seat> }
  /** A read or a packet that is taking long. */
  late?: true
  stallsBefore?: number
  leaked?: true
}

/** A loan, with the fiber that asked for it. */
export class FiberLoan extends Loan {
  declare readonly owner: Fiber
  /** Set while the fiber waits. */
  resume: ((next: AnyEffect) => void) | undefined = undefined
  refusal: ConnectionPoolError | undefined = undefined
  /** Set while the borrower has it, even if the connection has died. */
  lent: Lent | undefined = undefined
  ride: Ride | undefined = undefined

  constructor(
    readonly site: Site | undefined,
    readonly borrower: Borrower,
    readonly interruptible: boolean,
    timeout: Timeout,
    owner: Fiber,
    endsWithOwner: boolean,
    outer: Loan | undefined
  ) {
    super(timeout, owner, endsWithOwner, outer)
  }
}

/** What the files of this folder share. The linter keeps it from all others, which get a `RunningPool`. */
export interface Parts {
  readonly settings: Settings
  readonly kind: ConnectionKind
  readonly background: Background
  readonly monitor: Monitor
  /** To be read freely, and changed only by the `Lender` or in a `transition`. */
  readonly state: PoolState<FiberLoan>
  /** Changes the state, and does what that calls for. */
  readonly transition: (change: (now: number) => void) => void
}
