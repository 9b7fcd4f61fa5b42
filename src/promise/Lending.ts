// A borrow from Promise code, from top to bottom. As a rule it starts no fiber.
import { setImmediate } from "node:timers"
import { Effect, Exit } from "effect"
import { errorOf, interruptSoon } from "#effect"
import type { ReadOptions } from "../cluster/readOnly.js"
import type { Tally } from "../diagnostics/Loops.js"
import { type Site, Unrecorded } from "../diagnostics/site.js"
import type { Outcome } from "../pool/ConnectionKind.js"
import { refuseSoon } from "../pool/fibers.js"
import type { End, Taker } from "../pool/startPool.js"
import { abortLoan } from "../session/cancel/abortRaw.js"
import { abortErrorOf, onAbort } from "../session/cancel/signals.js"
import { setUpReplacedQuery } from "../session/guardClient.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { OpenSandbox } from "../session/sandbox/Sandboxes.js"
import type { Session } from "../session/Session.js"
import { checkStandalone, leftOpen, type Remedies, warnOfLostEffect } from "../session/statements/standalone.js"
import type { Route } from "../session/Route.js"
import { allConnections, type DatabasePool } from "../session/startDatabasePool.js"
import type { Statement, Wire } from "../session/Wire.js"
import { Calls } from "./Calls.js"
import { type Hook, runConnectHooks } from "./connectHooks.js"
import { awaitAbandoned } from "./lateStream.js"
import { asDriverError } from "./refusals.js"
import { type Callback, type Loan, Request, SITE_DEPTH } from "./Request.js"
import { SetUpCheck } from "./SetUpCheck.js"
import { takeOnFiber } from "./takeOnFiber.js"
import { NO_TERMS, type ViewTerms } from "./view.js"

/** The pool behind a drop-in, which may be its own or an Effect program's. */
export interface Backing<W extends Wire> {
  readonly running: DatabasePool<W, unknown>
  /** Called when the server has been reached. */
  readonly reached?: () => void
  readonly close: Effect.Effect<void>
}

export interface Borrowed extends Loan {
  readonly request: Request
  readonly callback: Callback
  /** A signal has taken the connection from its borrower. */
  readonly isAborted: boolean
}

/** What differs between the drop-ins for pg and for mysql2. Each call ends in one of the first three, on a later tick. */
export interface DropIn<W extends Wire, Client = W["client"]> {
  lent(borrowed: Borrowed, client: Client): void
  batched?(callback: Callback, error: unknown, result: unknown): void
  refused(callback: Callback, error: unknown): void
  readonly remedies: Remedies
  routeFor(reading: ReadOptions | undefined): Route<W>
  connectHooks(): Array<Hook>
  /** A connection is about to have its first loan. */
  connected?(): void
  /** A connection is gone. `first` is the client that the hooks saw, and `last` that of its latest loan. */
  lost?(first: Client, last: Client, diedIdle: { readonly cause: unknown } | undefined): void
}

/** What a drop-in remembers of a session that it has lent. */
interface Known<W extends Wire> {
  first: W["client"]
  last: W["client"]
  holder: Borrow<W> | undefined
  stopWatching?: () => void
}

const LEFT_OPEN = "A cursor or stream was left open at its release, so its connection is replaced."

const withSettings = (statement: Statement, { settings }: ViewTerms): Statement =>
  settings ? { ...statement, settings } : statement

export class Lending<W extends Wire> {
  readonly calls = new Calls()
  readonly known: WeakMap<Session, Known<W>> = new WeakMap()
  readonly setUps: SetUpCheck
  /** Bound, and so with no stack frame of its own. */
  readonly captureSite: (text: unknown) => Site | undefined
  private readonly mayBatch = (session: Session): boolean => this.known.has(session) && !setUpReplacedQuery(session)

  constructor(
    readonly backing: Backing<W>,
    readonly dropIn: DropIn<W>
  ) {
    const { sites } = backing.running
    this.captureSite = sites.capture.bind(sites, SITE_DEPTH)
    this.setUps = new SetUpCheck(
      backing.running,
      () => dropIn.connectHooks().length > 0,
      async (signal) => (await this.borrowForItself({ ...NO_TERMS, signals: [signal] })).release()
    )
  }

  /** 1. The call joins the pool's queue. */
  borrow(request: Request, callback: Callback): void {
    const { take, readOf, context, settings } = this.backing.running
    const { site, statement, text, terms, signals } = request
    const borrow = new Borrow(this, request, callback)
    this.calls.begun()
    const refusal = abortErrorOf(signals) ?? (text && checkStandalone(context, text, site, this.dropIn.remedies))
    if (refusal) return refuseSoon((error) => borrow.refused(error), refusal)
    const leave =
      terms.reading || terms.fork
        ? takeOnFiber(this.backing.running, this.dropIn.routeFor(terms.reading), request, borrow, this.mayBatch)
        : take(settings.dropInTimeout, statement && readOf(withSettings(statement, terms), this.mayBatch), borrow)
    if (signals) borrow.stopListening = onAbort(signals, (error) => borrow.abort(error, leave))
  }

  /** The sandbox's connection is borrowed like any other, so that the `connect` listeners have set it up. */
  sandbox(): Promise<OpenSandbox> {
    return this.backing.running.sandboxes.openForAll(() => this.borrowForItself(NO_TERMS))
  }

  private borrowForItself(terms: ViewTerms): Promise<{ session: Session<W>; release: () => void }> {
    const request = Object.assign(new Request(new Unrecorded(), terms), { isInternal: true })
    return new Promise((resolve, reject) =>
      this.borrow(request, (error, borrowed: Borrowed) =>
        error
          ? reject(error)
          : resolve({ session: request.session as Session<W>, release: () => borrowed.release(false) })
      )
    )
  }

  /** Calls that were made before this still get their turn. */
  async end(): Promise<void> {
    this.setUps.close()
    await this.calls.close(() => Effect.runPromise(this.backing.close))
    // The sessions of a shared pool live on, and would keep this one from being collected.
    for (const session of allConnections(this.backing.running)) this.known.get(session)?.stopWatching?.()
  }
}

/**
 * A class rather than an object literal. V8 learns that the objects of a literal live long, as waiters do, and then makes
 * them in its old heap, where they keep short-lived garbage alive.
 */
class Borrow<W extends Wire> implements Taker<LentConnection<W>>, Borrowed {
  tally: Tally | undefined = undefined
  isAborted = false
  stopListening: (() => void) | undefined = undefined
  private phase: "waiting" | "setting-up" | "handed" | "refused" = "waiting"
  private stopSetUp: (() => void) | undefined = undefined
  connection!: LentConnection<W>
  private returnPermit!: () => void
  /** Set until the connection has gone back. */
  private end: End | undefined = undefined

  constructor(
    private readonly lending: Lending<W>,
    readonly request: Request,
    readonly callback: Callback
  ) {}

  get site(): Site | undefined {
    return this.request.site
  }

  get lane(): string {
    return this.request.terms.lane
  }

  refused(error: unknown): void {
    const { calls, dropIn } = this.lending
    this.stopListening?.()
    calls.served()
    calls.ended()
    this.request.runInAsyncScope(() => dropIn.refused(this.callback, asDriverError(error)))
  }

  batched(error: Error | undefined, result: unknown): void {
    const { calls, dropIn } = this.lending
    this.stopListening?.()
    calls.served()
    calls.ended()
    this.noteAnswer()
    dropIn.batched!(this.callback, error?.cause, result)
  }

  /** 2. It has been given a connection. */
  lent(connection: LentConnection<W>, end: End, returnPermit: () => void): void {
    this.connection = connection
    this.returnPermit = returnPermit
    connection.fixTerms(this.request.terms.settings, this.request.signals, this.request.terms.reading !== undefined)
    const known = this.lending.known.get(connection.session)
    if (known) this.hand(known, end)
    else this.setUp(end)
  }

  /** 3. Before a connection's first loan here, the `connect` listeners run on it. If one fails, it is closed. */
  private setUp(end: End): void {
    const { lending, connection } = this
    const { backing, dropIn } = lending
    const { session, client } = connection
    const known: Known<W> = { first: client, last: client, holder: this }
    lending.known.set(session, known)
    known.stopWatching = watchForDeath(session, known, dropIn)
    backing.reached?.()
    if (!session.sandbox) dropIn.connected?.()
    const hooks = session.sandbox ? [] : dropIn.connectHooks()
    if (hooks.length === 0) return this.hand(known, end)
    this.phase = "setting-up"
    lending.setUps.begun()
    const { background, settings } = backing.running
    const setUp = runConnectHooks(session, [(first) => (known.first = first), ...hooks], settings.connectTimeout)
    const goOn = (exit: Exit.Exit<unknown, unknown>): void => {
      connection.renewClient()
      lending.setUps.ended(session, Exit.isSuccess(exit))
      if (Exit.isSuccess(exit) && this.phase === "setting-up") return this.hand(known, end)
      if (Exit.isFailure(exit)) session.discard()
      else known.holder = undefined
      end("failure")
      if (Exit.isFailure(exit) && this.phase === "setting-up") this.refused(errorOf(exit.cause))
    }
    const fiber = background.fork(setUp)
    fiber.addObserver((exit) => this.request.runInAsyncScope(() => process.nextTick(goOn, exit)))
    // A caller's abort leaves the set-up to end for the next one. A probe is aborted only when the pool ends.
    if (this.request.isInternal) this.stopSetUp = () => interruptSoon(fiber)
  }

  /** 4. The borrower gets its client. */
  private hand(known: Known<W>, end: End): void {
    const { session, client } = this.connection
    this.phase = "handed"
    this.end = end
    known.last = client
    known.holder = this
    this.request.loan = this
    if (this.request.site instanceof Unrecorded && !this.request.isPoolQuery)
      session.activity.captureSite = this.lending.captureSite
    if (this.request.isPoolQuery) session.expectLast()
    this.lending.calls.served()
    if (session.failure) this.giveBack("failure")
    if (this.request.isInternal) this.callback(undefined, this)
    else this.lending.dropIn.lent(this, client)
  }

  /** 5. As with the drivers' own pools, statements that were sent before the release still run to their end. */
  release(drop: boolean): void {
    const { connection } = this
    const { session } = connection
    if (connection.revoked) return
    connection.revoke()
    if (!this.request.isPoolQuery) this.noteAnswer()
    if (drop) return this.drop()
    if (!session.busy) return this.giveBack("success")
    this.returnPermit()
    session.whenIdle(() => this.giveBack("success"))
    if (!session.mayStream) return
    const { running } = this.lending.backing
    const replace = Effect.andThen(
      Effect.sync(() => this.drop()),
      Effect.logWarning(LEFT_OPEN)
    )
    const watch = awaitAbandoned(
      session,
      () => this.end !== undefined,
      running.settings.leakTimeout,
      () => running.stats().pending > 0
    )
    running.background.fork(Effect.flatMap(watch, (isAbandoned) => (isAbandoned ? replace : Effect.void)))
  }

  /**
   * A signal has aborted. A borrower loses its connection, though it may not notice for a while, so that its locks go at
   * once.
   */
  abort(error: Error, leaveQueue: () => void): void {
    if (this.phase === "handed") {
      const { session } = this.connection
      this.isAborted = true
      this.connection.revoke()
      abortLoan(session, error)
      // Not at once, or the connection could go to another call that the same signal is about to end.
      return process.nextTick(() => session.whenIdle(() => this.giveBack("cut-short")))
    }
    if (this.phase === "waiting") leaveQueue()
    else this.stopSetUp?.()
    this.phase = "refused"
    refuseSoon((error) => this.refused(error), error)
  }

  /** Its caller is about to go on, perhaps with the next borrow of a loop. */
  private noteAnswer(): void {
    if (this.tally) this.lending.backing.running.noteAnswer(this.tally)
  }

  private drop(): void {
    if (this.end) this.connection.session.discard()
    this.giveBack("failure")
  }

  /** 6. The pool has it again. */
  giveBack(outcome: Outcome): void {
    const { end, lending } = this
    if (!end) return
    this.end = undefined
    this.stopListening?.()
    const { session } = this.connection
    lending.known.get(session)!.holder = undefined
    if (outcome === "success" && !this.request.isPoolQuery && !this.request.isInternal)
      warnOfLostEffect(session, this.request.site)
    if (outcome === "success" && this.request.isPoolQuery && session.inTransaction())
      this.request.undone = leftOpen(lending.dropIn.remedies)
    if (this.request.isPoolQuery) this.noteAnswer()
    end(outcome, outcome === "cut-short")
    lending.calls.ended()
  }
}

/** Takes a dead connection back, since its holder may never release it, and has the drop-in emit its events. */
const watchForDeath = <W extends Wire>(session: Session, known: Known<W>, dropIn: DropIn<W>): (() => void) =>
  session.whenDead(() => {
    const diedIdle = known.holder || session.failure!.retired ? undefined : session.failure
    // On a later turn, so that the borrower's statements fail first.
    setImmediate(() => {
      known.holder?.giveBack("failure")
      if (!session.sandbox) dropIn.lost?.(known.first, known.last, diedIdle)
    })
  })
