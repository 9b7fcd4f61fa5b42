import { Effect } from "effect"
import { checkReady, type Observable } from "../pool/api.js"
import { PAUSE_AFTER, PROBE_WAIT } from "../pool/readiness.js"
import type { Session } from "../session/Session.js"
import type { DatabasePool } from "../session/startDatabasePool.js"

/**
 * A Promise pool's `connect` listeners run at a connection's first loan, after its login. If they fail, so does every
 * call, though the logins succeed. This makes readiness depend on them too.
 */
export class SetUpCheck {
  private latest: "none" | "running" | "passed" | "failed" = "none"
  private failedAt = -Infinity
  private readonly passed = new WeakSet<Session>()
  /** Probes share one borrow until it ends, so that listeners which hang cost one connection. */
  private borrowing: Promise<unknown> | undefined = undefined
  private stopBorrowing: AbortController | undefined = undefined
  private isClosed = false

  constructor(
    private readonly running: DatabasePool<any, unknown>,
    private readonly hasListeners: () => boolean,
    /** Borrows a connection, which runs the listeners on a new one, and gives it back. */
    private readonly borrowOnce: (signal: AbortSignal) => Promise<unknown>
  ) {}

  begun(): void {
    if (this.latest === "none") this.latest = "running"
  }

  ended(session: Session, hasPassed: boolean): void {
    this.latest = hasPassed ? "passed" : "failed"
    if (hasPassed) this.passed.add(session)
    else this.failedAt = performance.now()
  }

  close(): void {
    this.isClosed = true
    this.stopBorrowing?.abort()
  }

  get observable(): Observable {
    const { pool } = this.running
    const canConnect = (pool as typeof pool & Record<typeof checkReady, () => Effect.Effect<boolean>>)[checkReady]
    const check = (): Effect.Effect<boolean> =>
      Effect.flatMap(canConnect(), (can) => (can ? this.probe() : Effect.succeed(false)))
    return Object.create(pool, { [checkReady]: { value: check } }) as Observable
  }

  private get isInDoubt(): boolean {
    const isSetUp = (session: Session): boolean => this.passed.has(session) && !session.failure
    return this.latest !== "passed" && this.hasListeners() && !this.running.connections().some(isSetUp)
  }

  private probe(): Effect.Effect<boolean> {
    if (this.isClosed) return Effect.succeed(false)
    if (!this.isInDoubt || this.running.stats().suspended) return Effect.succeed(true)
    if (performance.now() - this.failedAt < PAUSE_AFTER.passing) return Effect.succeed(false)
    const borrowing = (this.borrowing ??= this.borrowOnce((this.stopBorrowing = new AbortController()).signal)
      .catch(() => {})
      .finally(() => (this.borrowing = undefined)))
    const waited = Effect.timeoutOption(
      Effect.promise(() => borrowing),
      PROBE_WAIT
    )
    // With "none", the pool was too busy to lend a connection, and a busy pool is ready.
    return Effect.map(waited, () => !this.isClosed && (this.latest === "none" || !this.isInDoubt))
  }
}
