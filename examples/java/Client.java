import java.io.IOException;
import java.net.Socket;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/**
 * Sends 50 requests at once to `rowmill serve`, first over plain TCP and then over HTTP.
 *
 * <pre>
 * rowmill serve --model openai-community/gpt2 --tcp-port 9000 --min-new-tokens 200 --max-new-tokens 200
 * java examples/java/Client.java [HOST [HTTP_PORT [TCP_PORT [NEW_TOKENS]]]]
 * </pre>
 *
 * Needs Java 11 and nothing else. If the server has an API key, set ROWMILL_API_KEY.
 */
public final class Client {
    private static final int CLIENTS = 50;

    private interface Route {
        String ask(String prompt) throws IOException, InterruptedException;
    }

    private Client() {}

    public static void main(String[] args) throws InterruptedException {
        String host = args.length > 0 ? args[0] : "127.0.0.1";
        int httpPort = args.length > 1 ? Integer.parseInt(args[1]) : 8000;
        int tcpPort = args.length > 2 ? Integer.parseInt(args[2]) : 9000;
        int newTokens = args.length > 3 ? Integer.parseInt(args[3]) : 200;

        HttpClient http = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        URI url = URI.create("http://" + host + ":" + httpPort + "/v1/completions");
        int answered = askAtOnce("TCP", prompt -> overTcp(host, tcpPort, prompt));
        answered += askAtOnce("HTTP", prompt -> overHttp(http, url, prompt, newTokens));
        System.exit(answered == 2 * CLIENTS ? 0 : 1);
    }

    /** Returns the prompt and its continuation. The server's flags say how much it writes. */
    private static String overTcp(String host, int port, String prompt) throws IOException {
        try (Socket socket = new Socket(host, port)) {
            // No framing: the silence after it ends the request. So would socket.shutdownOutput().
            socket.getOutputStream().write(prompt.getBytes(StandardCharsets.UTF_8));
            String reply = new String(socket.getInputStream().readAllBytes(), StandardCharsets.UTF_8);
            if (!reply.startsWith(prompt.strip()) || reply.contains("\nrowmill: error: ")) {
                throw new IOException(reply);
            }
            return reply;
        }
    }

    /** Returns the response's JSON. The continuation is choices[0].text. */
    private static String overHttp(HttpClient http, URI url, String prompt, int newTokens)
            throws IOException, InterruptedException {
        String body = "{\"prompt\": " + quote(prompt) + ", \"temperature\": 0, \"min_tokens\": "
                + newTokens + ", \"max_tokens\": " + newTokens + "}";
        HttpRequest.Builder request = HttpRequest.newBuilder(url)
                .header("Content-Type", "application/json")
                .POST(HttpRequest.BodyPublishers.ofString(body));
        String key = System.getenv("ROWMILL_API_KEY");
        if (key != null) {
            request.header("Authorization", "Bearer " + key);
        }
        HttpResponse<String> response = http.send(request.build(), HttpResponse.BodyHandlers.ofString());
        if (response.statusCode() != 200) {
            throw new IOException(response.statusCode() + " " + response.body());
        }
        return response.body();
    }

    /** Prints the first reply and every failure, and returns how many were answered. */
    private static int askAtOnce(String name, Route route) throws InterruptedException {
        List<Callable<String>> requests = new ArrayList<>();
        for (int day = 1; day <= CLIENTS; day++) {
            String prompt = "Day " + day + " at the caf\u00e9.\nThe \"special\" today is";
            requests.add(() -> route.ask(prompt));
        }
        ExecutorService threads = Executors.newFixedThreadPool(CLIENTS);
        long started = System.nanoTime();
        List<Future<String>> replies = threads.invokeAll(requests);
        double seconds = (System.nanoTime() - started) / 1e9;
        threads.shutdown();

        int answered = 0;
        for (Future<String> reply : replies) {
            try {
                String text = reply.get();
                if (answered++ == 0) {
                    System.out.println(text);
                }
            } catch (ExecutionException failure) {
                System.err.println(name + ": " + failure.getCause());
            }
        }
        System.out.printf("%s: %d of %d answered in %.1f s%n", name, answered, CLIENTS, seconds);
        return answered;
    }

    private static String quote(String text) {
        StringBuilder json = new StringBuilder("\"");
        for (char c : text.toCharArray()) {
            if (c < ' ' || c == '"' || c == '\\') {
                json.append(String.format("\\u%04x", (int) c));
            } else {
                json.append(c);
            }
        }
        return json.append('"').toString();
    }
}
