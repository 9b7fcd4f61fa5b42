import { type ChildProcess, execFile, spawn } from "node:child_process"
import { once } from "node:events"
import { chownSync, mkdtempSync, rmSync, writeFileSync } from "node:fs"
import { type AddressInfo, createServer } from "node:net"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { promisify } from "node:util"
import { isRoot, pathOf, type Program } from "./programs.js"

// Database servers refuse to run as root, so root runs them as nobody.
const owner = isRoot ? { uid: 65534, gid: 65534 } : undefined

const bind = (port: number) =>
  new Promise<number | undefined>((resolve) => {
    const server = createServer().on("error", () => resolve(undefined))
    server.listen(port, "127.0.0.1", () => {
      const bound = (server.address() as AddressInfo).port
      server.close(() => resolve(bound))
    })
  })

let portsTaken = 0

/**
 * A port that stays free while its server is restarted: below the range that the kernel gives to outgoing
 * connections, and in a block that belongs to this process.
 */
export const freePort = async (): Promise<number> =>
  (await bind(10_000 + (process.pid % 500) * 40 + (portsTaken++ % 40))) ?? freePort()

/** A throwaway folder, and the programs that run in it. */
export const makeWorkshop = () => {
  const dir = mkdtempSync(join(tmpdir(), "pool-test-"))
  if (owner) chownSync(dir, owner.uid, owner.gid)
  const options = { ...owner, cwd: dir, env: { PATH: process.env.PATH, HOME: dir, TMPDIR: dir } }
  let child: ChildProcess | undefined
  const isRunning = () => child !== undefined && child.exitCode === null && child.signalCode === null
  const stop = async (signal: NodeJS.Signals) => {
    if (isRunning() && child!.kill(signal)) await once(child!, "exit")
  }
  const killOnExit = () => child?.kill("SIGKILL")
  process.once("exit", killOnExit)

  return {
    dir,
    stop,
    run: (program: Program, args: Array<string>) => promisify(execFile)(pathOf(program), args, options),
    write: (name: string, text: string) => {
      writeFileSync(join(dir, name), text, { mode: 0o600 })
      if (owner) chownSync(join(dir, name), owner.uid, owner.gid)
      return join(dir, name)
    },
    /** Starts the folder's server, and waits until `probe` succeeds. */
    serve: async (program: Program, args: Array<string>, probe: () => Promise<unknown>) => {
      let log = ""
      child = spawn(pathOf(program), args, { ...options, stdio: ["ignore", "ignore", "pipe"] })
      child.stderr!.on("data", (data) => (log = (log + data).slice(-4_000)))
      for (let attempt = 0; ; attempt++) {
        try {
          return await probe()
        } catch (cause) {
          if (!isRunning() || attempt > 1_200) throw new Error(`${program} did not start:\n${log}`, { cause })
          await sleep(50)
        }
      }
    },
    remove: async (signal: NodeJS.Signals) => {
      await stop(signal)
      process.off("exit", killOnExit)
      rmSync(dir, { recursive: true, force: true })
    }
  }
}

export type Workshop = ReturnType<typeof makeWorkshop>

/** A self-signed certificate for localhost, which is its own private CA. */
export const makeCertificate = async (workshop: Workshop, name: string) => {
  const [cert, key] = [join(workshop.dir, `${name}.crt`), join(workshop.dir, `${name}.key`)]
  const request = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=${name}`
  const names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
  await workshop.run("openssl", [...request.split(" "), "-addext", names, "-keyout", key, "-out", cert])
  return { cert, key }
}
