// While callers wait and statements may be waiting for locks, this asks the server who blocks whom. It runs in the
// background, on the session that cancels use, and a diagnosis reads its latest answer.
import { Effect, Exit } from "effect"
import { errorOf } from "#effect"
import type { LockChain } from "../../diagnostics/lockChain.js"
import { LONG_HOLD } from "../../diagnostics/RecentLoad.js"
import { describeError } from "../../diagnostics/words.js"
import type { LockReport } from "../../pool/ConnectionKind.js"
import { awaiting, within } from "../../pool/fibers.js"
import type { RunningPool } from "../../pool/startPool.js"
import { addressOf, type Canceller } from "../cancel/Canceller.js"
import type { Session } from "../Session.js"
import { type Answer, askWhoBlocks, unanswered } from "./askWhoBlocks.js"

/** How often it looks at the pool's own sessions, which costs the server nothing. */
const LOOK_INTERVAL = 50
/** Short statements are asked about only when callers have waited at this many looks in a row. */
const SUSTAINED_LOOKS = 4
/** The time between two questions: while a lock is found or statements are long, and otherwise. */
const SOON = 2_000
const SELDOM = 10_000
/** The same, once the last answer no longer fits what the pool is running. */
const SOONEST = 500
/** For so long a diagnosis says that the answer is on its way. After that it says that there is none. */
const EXPECTED_WITHIN = 350
const ASK_TIMEOUT = 5_000
/** Short waits come and go, so they are sampled several times, and the middle sample counts. */
const SAMPLES = 3
const SAMPLE_INTERVAL = 15
/** Each time that a row changes hands, its whole queue is woken, and for a moment none of it waits. */
const SAMPLES_OF_QUEUE = 5
/** A blocker that has been idle this long is no part of a moving queue. */
const LASTING = 1_000
/** A statement that was not blocked is in doubt again once it takes this many times as long, and at least this time. */
const SLOWDOWN = 3
const LEAST_DOUBTFUL = 5
const MOST_CLEARED = 100

/** `long`: a statement has run for a while. `short`: many quick statements could be taking turns at a lock. */
type Suspicion = "long" | "short"

interface Finding extends Answer {
  readonly at: number
  readonly suspicion: Suspicion
  /** Most of the suspects were blocked, so later statements like them are taken to be. */
  readonly isWidespread: boolean
  /** The statements that have been found not to be blocked, each with the longest that it had run by then. */
  readonly cleared: ReadonlyMap<string | undefined, number>
}

type Watched = Pick<RunningPool<Session, unknown>, "connections" | "timers" | "isStarved" | "reviewIncident">

const runningMillis = ({ activity }: Session, now: number): number => now - (activity.runningSince ?? now)

const isLong = (session: Session, now: number): boolean => runningMillis(session, now) >= LONG_HOLD

const isSuspect = (session: Session, now: number): boolean => isLong(session, now) || session.activity.mayWaitForLock

/** The blocked statements of that answer that are still running. */
const stillBlocked = ({ runs }: Answer): number =>
  [...runs].filter(([{ activity }, { since, isBlocked }]) => isBlocked && activity.runningSince === since).length

/** Samples until most of the suspects are found blocked, and otherwise gives the sample with most. */
const mostBlocked = (
  once: Effect.Effect<Answer, unknown>,
  samples: number,
  suspects: number
): Effect.Effect<Answer, unknown> =>
  Effect.flatMap(once, (first) => {
    if (samples === 1 || first.unseen || 2 * first.blocked >= suspects) return Effect.succeed(first)
    const rest = Effect.delay(mostBlocked(once, samples - 1, suspects), SAMPLE_INTERVAL)
    return Effect.map(rest, (best) => (best.blocked >= first.blocked ? best : first))
  })

const aged = ({ blocker, links, between }: LockChain, millis: number): LockChain => {
  const idleMillis = blocker.idleMillis === undefined ? undefined : blocker.idleMillis + millis
  return { blocker: { ...blocker, idleMillis }, links: [{ ...links[0]!, idleMillis }, ...links.slice(1)], between }
}

export class LockWatch {
  private finding: Finding | undefined = undefined
  private askingSince: number | undefined = undefined
  private starvedLooks = 0
  private pause = LOOK_INTERVAL

  constructor(
    private readonly pool: Watched,
    private readonly canceller: Canceller,
    private readonly now: () => number
  ) {}

  /** One step of its supervised fiber. While nothing in the pool changes, it looks ever more rarely. */
  step(): Effect.Effect<void> {
    const { timers, isStarved } = this.pool
    const rest = Effect.suspend(() => {
      if (!isStarved()) return ((this.pause = LOOK_INTERVAL), timers.nextStarvation)
      const waking = Effect.timeout(timers.nextStarvation, this.pause)
      const [onFailure, onSuccess] = [() => void (this.pause *= 2), () => void (this.pause = LOOK_INTERVAL)]
      return Effect.match(waking, { onFailure, onSuccess })
    })
    const look = Effect.suspend(() => this.look())
    return Effect.andThen(rest, Effect.delay(look, LOOK_INTERVAL))
  }

  private look(): Effect.Effect<void> {
    const now = this.now()
    this.starvedLooks = this.pool.isStarved() ? this.starvedLooks + 1 : 0
    const suspicion = this.suspicion(now)
    if (!suspicion || this.starvedLooks < (suspicion === "short" ? SUSTAINED_LOOKS : 1)) return Effect.void
    const { finding } = this
    const interval = this.fitting(suspicion, now) ? this.intervalAfter(finding!) : SOONEST
    return now - (finding?.at ?? -Infinity) >= interval ? this.ask(suspicion, now) : Effect.void
  }

  private suspicion(now: number): Suspicion | undefined {
    const lent = this.lent()
    if (lent.some((session) => isLong(session, now))) return "long"
    return lent.some(({ activity }) => activity.mayWaitForLock) ? "short" : undefined
  }

  private lent(): Array<Session> {
    return this.pool.connections().filter(({ lent, failure }) => lent && !failure)
  }

  private intervalAfter({ suspicion, blocked, runs, unseen }: Finding): number {
    const isBlind = runs.size === 0 || (unseen !== undefined && blocked === 0)
    return !isBlind && (suspicion === "long" || blocked > 0) ? SOON : SELDOM
  }

  /** The latest answer, if it still says something about what the pool is running. */
  private fitting(suspicion: Suspicion | undefined, now: number): Finding | undefined {
    const { finding } = this
    if (!finding || stillBlocked(finding) > 0) return finding
    const isOld = now - finding.at > this.intervalAfter(finding) + SOON
    const hasLetGo = (finding.chain?.blocker.idleMillis ?? 0) + now - finding.at >= SOON + LASTING
    const isOfShort = finding.suspicion === "short" && suspicion === "long" && !finding.isWidespread && !finding.unseen
    return isOld || (finding.blocked > 0 && hasLetGo) || isOfShort || this.isOutgrown(finding, now)
      ? undefined
      : finding
  }

  /** The answer found no lock, but most connections now run other statements, or far slower ones. */
  private isOutgrown({ blocked, unseen, cleared }: Finding, now: number): boolean {
    if (blocked > 0 || unseen) return false
    const lent = this.lent()
    const isInDoubt = (session: Session): boolean => {
      const millis = runningMillis(session, now)
      if (millis < LEAST_DOUBTFUL || !isSuspect(session, now)) return false
      const known = cleared.get(session.activity.runningStatement()) ?? 0
      return known < LONG_HOLD && millis > SLOWDOWN * known
    }
    return 2 * lent.filter(isInDoubt).length > lent.length
  }

  private ask(suspicion: Suspicion, now: number): Effect.Effect<void> {
    const suspects = this.lent().filter((session) => isSuspect(session, now))
    const { peer, identity } = suspects[0]!.server.info
    const mayQueue = suspects.filter(({ activity }) => activity.mayWaitForLock).length > 1
    const sample = (side: Session): Effect.Effect<Answer, unknown> => {
      const lent = (): Array<Session> =>
        [...new Set([suspects[0]!, ...this.lent()])].filter(
          ({ server: { info } }) => info.identity && addressOf(info.peer) === addressOf(peer)
        )
      const once = awaiting(() => askWhoBlocks(lent(), side))
      if (suspicion === "long") return mostBlocked(once, mayQueue ? SAMPLES_OF_QUEUE : 1, suspects.length)
      const several = Effect.replicateEffect(Effect.delay(once, SAMPLE_INTERVAL), SAMPLES)
      return Effect.map(several, (all) => all.toSorted((a, b) => a.blocked - b.blocked)[Math.floor(SAMPLES / 2)]!)
    }
    const asking = identity
      ? this.canceller.withSideSession(peer, sample)
      : Effect.succeed(unanswered("a pooler or proxy hides which of the server's sessions are its own"))
    const earlier = this.finding?.cleared
    const cleared = new Map(earlier && earlier.size < MOST_CLEARED ? earlier : [])
    for (const session of suspects) {
      const statement = session.activity.runningStatement()
      cleared.set(statement, Math.max(cleared.get(statement) ?? 0, runningMillis(session, now)))
    }
    this.askingSince = now
    return Effect.map(within(ASK_TIMEOUT, "The question", asking), (exit) => {
      const answer = Exit.isSuccess(exit)
        ? exit.value
        : unanswered(`it could not ask the server (${describeError(errorOf(exit.cause))})`)
      const isWidespread = answer.blocked > 0 && 2 * answer.blocked >= suspects.length
      if (answer.blocked > 0 || answer.unseen) cleared.clear()
      this.finding = { ...answer, at: this.now(), suspicion, isWidespread, cleared }
      this.askingSince = undefined
      this.pool.reviewIncident()
    })
  }

  /** What is known now. */
  report(): LockReport<Session> {
    const now = this.now()
    const suspicion = this.suspicion(now)
    const finding = this.fitting(suspicion, now)
    if (!finding) {
      if (suspicion) this.pool.timers.wakeIfStarved()
      const isLate = now - (this.askingSince ?? now) > EXPECTED_WITHIN
      const unseen = isLate ? unanswered("the server has not answered its question yet").unseen : undefined
      return { isAsking: suspicion !== undefined && !isLate, unseen, waits: () => false }
    }
    const { runs, chain, root, longestWaiter, unseen, isWidespread } = finding
    const waits = (session: Session): boolean => {
      const [run, since] = [runs.get(session), session.activity.runningSince]
      return since !== undefined && (run?.since === since ? run.isBlocked : isWidespread && isSuspect(session, now))
    }
    const hasNotMoved = stillBlocked(finding) === finding.blocked
    const present = chain && hasNotMoved ? aged(chain, now - finding.at) : chain
    return { isAsking: false, chain: present, root, longestWaiter, unseen, waits }
  }
}
