import { type ChildProcess, fork } from "node:child_process"
import { once } from "node:events"
import { quantile, type Round } from "./measure.js"
import type { Work } from "./Work.js"

export interface Race extends Work {
  readonly title: string
  /** Default: 3. */
  readonly effect?: 4
  readonly subject: string
  readonly peers: ReadonlyArray<string>
}

const ROUNDS = Number(process.env.ROUNDS ?? 5)
const ROUND_MILLIS = Number(process.env.ROUND_MILLIS ?? 500)
const WARM_UP_MILLIS = 2_000
/** Its rarer statements take this long to have run on every connection. */
const SHOP_WARM_UP_MILLIS = 5_000

const reply = (worker: ChildProcess): Promise<Round> =>
  new Promise((resolve, reject) => {
    worker.once("exit", reject).once("message", (round) => {
      worker.off("exit", reject)
      resolve(round as Round)
    })
  })

const time = (millis: number): string => `${Number(millis.toPrecision(2))} ms`

export const runRace = async (race: Race): Promise<void> => {
  const names = [race.subject, ...race.peers]
  const entrants = []
  for (const name of names) {
    const worker = fork(new URL("worker.js", import.meta.url), [JSON.stringify([name, race.effect ?? 3, race])], {
      execArgv: race.effect ? ["--import", "./v4/hooks.js"] : []
    })
    await reply(worker)
    worker.send(race.shop ? SHOP_WARM_UP_MILLIS : WARM_UP_MILLIS)
    await reply(worker)
    entrants.push({ name, worker, rounds: [] as Array<Round> })
  }
  for (let round = 0; round < ROUNDS; round++) {
    for (const { worker, rounds } of round % 2 ? entrants.toReversed() : entrants) {
      worker.send(ROUND_MILLIS)
      rounds.push(await reply(worker))
    }
  }
  for (const { worker } of entrants) {
    worker.disconnect()
    await once(worker, "exit")
  }

  const subject = entrants[0]!.rounds
  const lines = entrants.map(({ name, rounds }) => {
    const median = (field: keyof Round): number =>
      quantile(
        rounds.map((round) => round[field]),
        0.5
      )
    const ratios = rounds.map((round, index) => subject[index]!.perSecond / round.perSecond)
    const [ratio, low, high] = [0.5, 0, 1].map((q) => quantile(ratios, q).toFixed(2))
    const comparison = name === race.subject ? "" : `${ratio}x (${low} to ${high})`
    const cells = [
      name,
      Math.round(median("perSecond")).toLocaleString("en"),
      time(median("p50")),
      time(median("p99")),
      comparison
    ]
    return `| ${cells.join(" | ")} |`
  })
  console.log(`\n${race.title}\n\n| | a second | p50 | p99 | ours is (spread) |\n| --- | --- | --- | --- | --- |`)
  console.log(lines.join("\n"))
}
