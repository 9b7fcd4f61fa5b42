import { Effect, Fiber as Fibers, type Scope } from "effect"
import type { Fiber } from "#effect"
import type { Background } from "../../pool/Background.js"

const PAUSE_STEP = 250
const LONGEST_PAUSE = 1_000
const LOG_EVERY = 10_000

interface Checks {
  readonly pingIdle: Effect.Effect<void>
  /** Opens an extra connection, to see whether the host name leads to a writable server by now. */
  readonly connect: Effect.Effect<unknown, unknown, Scope.Scope>
}

/** A write that is refused as read-only may mean a fail-over. This has all connections checked, and logs the result. */
export class RefusedWrites {
  #count = 0
  private running: { readonly fiber: Fiber; readonly done: Promise<unknown> } | undefined = undefined
  private probes = 0
  private nextProbeAt = 0
  private loggedAt = -Infinity
  private wasReplaced = false

  constructor(
    private readonly background: Background,
    private readonly settings: { readonly name: string; readonly pingTimeout: number },
    private readonly checks: Checks
  ) {}

  get count(): number {
    return this.#count
  }

  get close(): Effect.Effect<void> {
    return Effect.suspend(() => Fibers.interruptAll(this.running ? [this.running.fiber] : []))
  }

  /** Starts the pings before the caller gets its error, so that a retry cannot borrow an unchecked connection. */
  note(): void {
    this.#count++
    Effect.runSync(this.checks.pingIdle)
  }

  /**
   * Looks for a writable server with one extra connection, unless that was done a moment ago. To replace the pool's own
   * connections instead would churn a pool that is pointed at a standby on purpose.
   */
  probe(): Promise<unknown> | undefined {
    const { background } = this
    if (this.running || background.now() < this.nextProbeAt) return this.running?.done
    const fiber = background.fork(Effect.exit(Effect.scoped(this.checks.connect)))
    // Pings wait for this, so it may use only half of their time.
    const wait = Effect.exit(Effect.timeout(Fibers.await(fiber), this.settings.pingTimeout / 2))
    const done = new Promise((resolve) => background.fork(wait).addObserver(resolve))
    this.running = { fiber, done }
    fiber.addObserver(() => {
      this.running = undefined
      this.nextProbeAt = background.now() + Math.min(PAUSE_STEP * this.probes++, LONGEST_PAUSE)
    })
    return done
  }

  report(isReplaced: boolean): void {
    const now = this.background.now()
    if (isReplaced) this.probes = 0
    if (isReplaced === this.wasReplaced && now - this.loggedAt < LOG_EVERY) return
    this.loggedAt = now
    this.wasReplaced = isReplaced
    const action = isReplaced
      ? "Its connections are being replaced."
      : "No writable one has been found, so its connections stay."
    this.background.fork(
      Effect.logWarning(`Pool "${this.settings.name}" had a write refused by a read-only server. ${action}`)
    )
  }
}
