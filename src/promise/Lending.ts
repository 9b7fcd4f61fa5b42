// A borrow from Promise code, from top to bottom. It starts no fiber, except to set up a new connection.
import { AsyncResource } from "node:async_hooks"
import { setImmediate } from "node:timers"
import { Effect, Exit } from "effect"
import { errorOf } from "#effect"
import type { Site } from "../diagnostics/site.js"
import type { Outcome } from "../pool/ConnectionKind.js"
import { ConnectError } from "../pool/errors.js"
import { refuseSoon } from "../pool/fibers.js"
import { hasOwnQuery } from "../session/guardClient.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { Session } from "../session/Session.js"
import { checkStandalone, type Remedies } from "../session/standalone.js"
import type { DatabasePool } from "../session/startDatabasePool.js"
import type { Statement, Wire } from "../session/Wire.js"
import { Calls } from "./Calls.js"
import { type Hook, runConnectHooks } from "./connectHooks.js"
import { awaitAbandoned } from "./lateStream.js"

/** Enough to reach the user's line from inside a query builder. */
export const SITE_DEPTH = 24

/** A pool, and what its Promise face may do to its life. */
export interface Backing<W extends Wire> {
  readonly running: DatabasePool<W, unknown>
  /** Called when the server has first been reached. */
  readonly reached?: () => void
  readonly close: Effect.Effect<void>
}

/** What differs between the pools that are stood in for. */
export interface Face<Client> {
  readonly remedies: Remedies
  connectHooks(): Array<Hook>
  /** A connection is gone. `first` is the client that the hooks saw, and `last` that of its latest loan. */
  lost(first: Client, last: Client, diedIdle: { readonly cause: unknown } | undefined): void
}

/** What is known of a call when it comes to borrow. */
export interface Request {
  readonly site: Site | undefined
  /** Set when the loan is for one statement. */
  readonly alone?: { readonly text: unknown }
  /** That statement, if a packet may run it. */
  statement?: Statement | undefined
  /** The session that it was lent. */
  session?: Session
}

/** It is told one of these, once, on a later tick. */
export interface Borrower<Client> {
  /** With `drop`, `release` closes the connection. Only its first call counts. */
  lent(client: Client, release: (drop: boolean) => void): void
  rode?(result: unknown): void
  refused(this: void, error: unknown): void
}

interface Known<Client> {
  first: Client
  last: Client
  /** Set while it is lent here. */
  giveBack: ((outcome: Outcome) => void) | undefined
}

/** Makes `callback` wait for the end of the request's loan, so that a next call finds its connection free. */
export const afterLoan = (request: Request, callback: (...args: Array<unknown>) => void): typeof callback => {
  const context = new AsyncResource("pool.query")
  return (...args) => {
    const answer = (): void => context.runInAsyncScope(() => process.nextTick(callback, ...args))
    if (request.session && !args[0]) request.session.whenIdle(answer)
    else answer()
  }
}

export class Lending<W extends Wire> {
  private readonly calls = new Calls()
  private readonly known = new WeakMap<Session, Known<W["client"]>>()
  private readonly mayCarry = (session: Session): boolean => this.known.has(session) && !hasOwnQuery(session)

  constructor(
    private readonly backing: Backing<W>,
    private readonly face: Face<W["client"]>
  ) {}

  /** 1. The call joins the pool's queue. */
  borrow(request: Request, borrower: Borrower<W["client"]>): void {
    const { take, readOf, context, settings } = this.backing.running
    const { site, alone, statement } = request
    const refusal = typeof alone?.text === "string" && checkStandalone(context, alone.text, site, this.face.remedies)
    if (refusal) return refuseSoon(borrower.refused, refusal)
    const call = this.calls.begin()
    const refused = (error: unknown): void => {
      call.ended()
      borrower.refused(error instanceof ConnectError ? error.cause : error)
    }
    take(site, settings.dropInTimeout, statement && readOf(statement, this.mayCarry), {
      refused,
      rode: (result) => (call.ended(), borrower.rode!(result)),
      lent: (lent, end) => {
        const lend = (): void => {
          call.served()
          this.lend(request, borrower, lent, (outcome) => (end(outcome), call.ended()))
        }
        if (this.known.has(lent.session)) lend()
        else this.introduce(lent, lend, (error) => (end("failure"), refused(error)))
      }
    })
  }

  /** 2. The first time that a connection is lent here, it meets the hooks. If one fails, it is not lent again. */
  private introduce(lent: LentConnection<W>, next: () => void, fail: (error: unknown) => void): void {
    const { running, reached } = this.backing
    const { session, client } = lent
    const known: Known<W["client"]> = { first: client, last: client, giveBack: undefined }
    this.known.set(session, known)
    session.whenDead(() => this.lost(session, known))
    reached?.()
    const hooks = this.face.connectHooks()
    if (hooks.length === 0) return next()
    const context = new AsyncResource("pool.connect")
    const setUp = runConnectHooks(
      session,
      [(first) => (known.first = first), ...hooks],
      running.settings.connectTimeout
    )
    known.giveBack = () => {}
    running.background.fork(setUp).addObserver((exit) => {
      known.giveBack = undefined
      lent.renewClient()
      if (Exit.isFailure(exit)) session.spoil()
      const goOn = Exit.isSuccess(exit) ? next : () => fail(errorOf(exit.cause))
      context.runInAsyncScope(() => process.nextTick(goOn))
    })
  }

  /** 3. The borrower gets its client. */
  private lend(request: Request, borrower: Borrower<W["client"]>, lent: LentConnection<W>, end: End): void {
    const { session, client } = lent
    const known = this.known.get(session)!
    let isOut = true
    const giveBack: End = (outcome) => {
      if (!isOut) return
      isOut = false
      known.giveBack = undefined
      end(outcome)
    }
    known.last = client
    known.giveBack = giveBack
    request.session = session
    if (request.alone) session.expectLast()
    if (session.failure) giveBack("failure")
    borrower.lent(client, (drop) => {
      if (lent.revoked) return
      lent.revoke()
      if (isOut) this.release(session, drop, giveBack, () => isOut)
    })
  }

  /** 4. As with the drivers' own pools, statements that were sent before the release still run to their end. */
  private release(session: Session, drop: boolean, giveBack: End, isOut: () => boolean): void {
    const { background, settings } = this.backing.running
    const close = (): void => {
      if (!isOut()) return
      session.discard()
      giveBack("failure")
    }
    if (drop) return close()
    session.whenIdle(() => giveBack("success"))
    if (!isOut() || !session.mayStream) return
    const abandoned = Effect.andThen(
      Effect.logWarning("A cursor or stream was left open at its release, so its connection is replaced."),
      Effect.sync(close)
    )
    background.fork(
      Effect.flatMap(awaitAbandoned(session, isOut, settings.leakTimeout), (is) => (is ? abandoned : Effect.void))
    )
  }

  private lost({ failure }: Session, known: Known<W["client"]>): void {
    const diedIdle = known.giveBack || failure!.retired ? undefined : failure
    // The session is in the middle of dying, and its borrower has yet to hear of that.
    setImmediate(() => {
      known.giveBack?.("failure")
      this.face.lost(known.first, known.last, diedIdle)
    })
  }

  /** Calls that were made before this still get their turn. */
  end(): Promise<void> {
    return this.calls.end(() => Effect.runPromise(this.backing.close))
  }
}

type End = (outcome: Outcome) => void
