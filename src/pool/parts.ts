import type { Effect, Tracer } from "effect"
import type { Fiber } from "#effect"
import { Loan, type Timeout } from "../core/model.js"
import type { PoolState } from "../core/PoolState.js"
import type { Monitor } from "../diagnostics/Monitor.js"
import type { Site } from "../diagnostics/site.js"
import type { Settings } from "../options/settings.js"
import type { Background } from "./Background.js"
import type { ConnectionKind } from "./ConnectionKind.js"
import type { ConnectionPoolError } from "./errors.js"

export type AnyEffect = Effect.Effect<any, any, any>
export type Borrower = (handle: unknown) => AnyEffect

/** A loan, with the fiber that asked for it. */
export class FiberLoan extends Loan {
  declare readonly owner: Fiber
  /** Set while the fiber waits. */
  resume: ((next: AnyEffect) => void) | undefined = undefined
  refusal: ConnectionPoolError | undefined = undefined
  /** Set while the borrower has it, even if the connection has died. */
  lent: { connection: unknown; handle: unknown; span: Tracer.AnySpan | undefined; leaked?: true } | undefined =
    undefined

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
