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
  /** Probes that come at once share one borrow. */
  private borrowing: Promise<unknown> | undefined = undefined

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

  get observable(): Observable {
    const { pool } = this.running
    const canConnect = (pool as typeof pool & Record<typeof checkReady, () => Effect.Effect<boolean>>)[checkReady]
    const check = (): Effect.Effect<boolean> =>
      Effect.flatMap(canConnect(), (can) => (can ? Effect.promise(() => this.probe()) : Effect.succeed(false)))
    return Object.create(pool, { [checkReady]: { value: check } }) as Observable
  }

  private get isInDoubt(): boolean {
    const isSetUp = (session: Session): boolean => this.passed.has(session) && !session.failure
    return this.latest !== "passed" && this.hasListeners() && !this.running.connections().some(isSetUp)
  }

  private async probe(): Promise<boolean> {
    if (!this.isInDoubt || this.running.stats().suspended) return true
    if (performance.now() - this.failedAt < PAUSE_AFTER.passing) return false
    this.borrowing ??= this.borrowOnce(AbortSignal.timeout(PROBE_WAIT))
      .catch(() => {})
      .finally(() => (this.borrowing = undefined))
    await this.borrowing
    // With "none", the pool was too busy to lend a connection, and a busy pool is ready.
    return this.latest === "none" || !this.isInDoubt
  }
}
