import { execFile } from "node:child_process"
import { fileURLToPath } from "node:url"
import { promisify } from "node:util"
import { build } from "esbuild"

const here = fileURLToPath(new URL(".", import.meta.url))
const root = fileURLToPath(new URL("../..", import.meta.url))
const programFor = (effect: 3 | 4) => `${here}node_modules/.program/effect${effect}.mjs`

/** Compiles the program, so that the tracer's are the only loader hooks. The drivers stay outside, for it to patch. */
export const compile = (effect: 3 | 4) =>
  build({
    entryPoints: [`${here}program.ts`],
    outfile: programFor(effect),
    bundle: true,
    platform: "node",
    format: "esm",
    external: ["pg", "pg-*", "mysql2", "@opentelemetry/api"],
    tsconfigRaw: {
      compilerOptions: {
        baseUrl: root,
        paths: {
          "#effect": [`src/effect${effect}/index.ts`],
          "#effect/*": [`src/effect${effect}/*.ts`],
          "#support/*": [`test/support/effect${effect}/*.ts`],
          "effect-connection-pool/*": ["src/entries/*.ts"]
        }
      }
    },
    // An alias is looked up from the working folder.
    absWorkingDir: effect === 4 ? `${root}v4` : root,
    alias: { effect: "effect", "@effect": "@effect" }
  })

export interface Tracer {
  readonly preload: Array<string>
  /** `port` is a loopback server that stands in for the agent, or for the service. */
  readonly env?: (port: number) => Record<string, string>
}

const datadog = (propagation: string): Tracer => ({
  preload: ["dd-trace/initialize.mjs", "./datadog.js"],
  env: (port) => ({
    DD_TRACE_EXPERIMENTAL_EXPORTER: "log",
    DD_DBM_PROPAGATION_MODE: propagation,
    DD_TRACE_DISABLED_PLUGINS: "net,dns",
    DD_TRACE_AGENT_URL: `http://127.0.0.1:${port}`,
    DD_DOGSTATSD_HOST: "127.0.0.1",
    DD_DOGSTATSD_PORT: String(port),
    DD_INSTRUMENTATION_TELEMETRY_ENABLED: "false",
    DD_REMOTE_CONFIGURATION_ENABLED: "false",
    DD_CRASHTRACKING_ENABLED: "false",
    DD_TRACE_STARTUP_LOGS: "false"
  })
})

export const tracers = {
  "dd-trace": datadog("disabled"),
  "dd-trace with DBM propagation": datadog("full"),
  Sentry: { preload: ["./sentry.js"], env: (port) => ({ SENTRY_DSN: `http://key@127.0.0.1:${port}/1` }) },
  OpenTelemetry: { preload: ["./opentelemetry.js"] },
  "OpenTelemetry with SQL comments": { preload: ["./opentelemetry.js"], env: () => ({ SQL_COMMENTS: "1" }) }
} satisfies Record<string, Tracer>

const fromDatadog = ({ span_id, parent_id, name, resource, error }) => ({
  id: span_id,
  parent: parent_id,
  name,
  text: resource === name ? undefined : resource,
  failed: error !== 0
})

/** Runs the program under a tracer. Gives what it printed last, and the finished spans with their parents' names. */
export const runTraced = async (tracer: Tracer, port: number, effect: 3 | 4, args: Array<string>) => {
  const { stdout } = await promisify(execFile)(
    process.execPath,
    [...tracer.preload.flatMap((file) => ["--import", file]), programFor(effect), ...args],
    { cwd: here, env: tracer.env?.(port) ?? {}, timeout: 100_000, maxBuffer: 1 << 26 }
  )
  const lines = stdout
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line))
  const spans = lines.flatMap((line) => line.traces?.flat().map(fromDatadog) ?? (line.id ? [line] : []))
  const nameOf = new Map(spans.map(({ id, name }) => [id, name]))
  return {
    ...lines.find((line) => line.answers),
    spans: spans.map((span) => ({ ...span, parent: nameOf.get(span.parent) }))
  }
}
